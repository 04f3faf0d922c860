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
  // These are set only if it keeps state.
  bool keeps_state;
  __typeof__(bridge_library_session_open)* session_open;
  __typeof__(bridge_library_session_shapes)* session_shapes;
  __typeof__(bridge_library_session_run)* session_run;
  __typeof__(bridge_library_session_reset)* session_reset;
  __typeof__(bridge_library_session_close)* session_close;
  __typeof__(bridge_library_close)* close;
  __typeof__(bridge_library_error)* error;
};

struct BridgeSession {
  BridgeModel* model;
  Session* state;  // NULL if the model keeps none.
};

// run.c. The public functions, in a session's state if that is not NULL.
BridgeStatus bridge_shape_in(const BridgeModel* model, Session* state, const BridgeArgument* inputs, int input_count,
                             int index, int64_t* shape);
BridgeStatus bridge_run_in(BridgeModel* model, Session* state, const BridgeArgument* inputs, int input_count,
                           const BridgeArgument* outputs, int output_count);

// open.c
void bridge_watch_file(BridgeModel* model, const struct stat* status);

#pragma GCC visibility pop

#endif
