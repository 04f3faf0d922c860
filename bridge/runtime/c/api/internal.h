// What the parts of the C API share. Programs include bridge.h.
#ifndef BRIDGE_INTERNAL_H_
#define BRIDGE_INTERNAL_H_

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include <stdbool.h>
#include <sys/stat.h>

#include "../format2.h"
#include "bridge.h"

#pragma GCC visibility push(hidden)

__attribute__((format(printf, 2, 3))) BridgeStatus bridge_fail(BridgeStatus status, const char* format, ...);

// Bytes of the artifact's file.
typedef struct {
  int64_t offset, size;
} Span;

#define DIGEST_TEXT 65

typedef struct {
  int file;
  struct stat status;  // From before it was read.
  Span library, code, weights;
  char checksum[DIGEST_TEXT];  // The library's.
} Archive;

// archive.c. The file is left for the caller to close, also after a failure.
BridgeStatus bridge_read_archive(const char* path, Archive* archive);
// Whether the library still has its checksum.
bool bridge_is_unchanged(const Archive* archive);

// threads.c
int bridge_physical_cores(void);
BridgeStatus bridge_thread_count(int asked, int* threads);

struct BridgeModel {
  Archive archive;
  int threads;
  void* library;
  bool holds_pool;
  Instance* instance;
  const Interface* interface;
  __typeof__(bridge_library_watch)* watch;
  __typeof__(bridge_library_run)* run;
  // These three are NULL in a library from before there were open axes.
  __typeof__(bridge_library_axis)* axis;
  __typeof__(bridge_library_shapes)* shapes;
  __typeof__(bridge_library_run_shaped)* run_shaped;
  __typeof__(bridge_library_close)* close;
  __typeof__(bridge_library_error)* error;
};

// open.c
void bridge_watch_file(BridgeModel* model, const struct stat* status);

#pragma GCC visibility pop

#endif
