// The calling thread's last error.
#include "internal.h"

#include <stdarg.h>
#include <stdio.h>

static _Thread_local char message[8192];

BridgeStatus bridge_fail(BridgeStatus status, const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  return status;
}

const char* bridge_error(void) { return message; }
