// The calling thread's last error.
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "library.h"

_Thread_local const char* error_kind;
static _Thread_local char message[1024];

RunStatus fail(const char* kind, const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  error_kind = kind;
  return status_of_error();
}

RunStatus status_of_error(void) {
  if (!error_kind) return RUN_FAILED;
  if (!strcmp(error_kind, "IndexError") || !strcmp(error_kind, "ZeroDivisionError")) return RUN_BAD_VALUE;
  if (!strcmp(error_kind, "TargetError")) return RUN_NO_CARD;
  return strcmp(error_kind, "MemoryError") ? RUN_FAILED : RUN_NO_MEMORY;
}

const char* bridge_library_error(void) { return message; }

// A kernel raises by this name. It is hidden, so that the library neither needs TVM's function nor displaces it.
void raise_from_kernel(const char* kind, const char** parts,
                       int32_t count) __asm__("TVMFFIErrorSetRaisedFromCStrParts");
void raise_from_kernel(const char* kind, const char** parts, int32_t count) {
  error_kind = kind, message[0] = 0;
  for (int i = 0; i < count; ++i) {
    if (parts[i]) strncat(message, parts[i], sizeof message - strlen(message) - 1);
  }
}
