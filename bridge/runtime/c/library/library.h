// What the parts of an artifact's library share. The compiler generates the tables, and links them with these files.
#ifndef BRIDGE_LIBRARY_H_
#define BRIDGE_LIBRARY_H_

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <tvm/ffi/c_api.h>

#include "../format2.h"

#define CACHE_LINE 64

enum { WEIGHTS, ARENA, PORTS };

typedef struct {
  int32_t memory;  // WEIGHTS, ARENA, or PORTS plus a port's number.
  int64_t offset;
  DLDataType dtype;
  int32_t ndim;
  const int64_t* shape;
} Argument;

typedef int Kernel(void* unused, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result);

typedef struct {
  Kernel* kernel;
  int32_t count, outputs;
  const Argument* arguments;
} Launch;

// The model as it was compiled for one target.
typedef struct {
  const char* target;
  const char* const* features;  // By LLVM's names, up to a NULL.
  int64_t arena_size;
  const Launch* launches;  // Up to one with no kernel.
} TargetBuild;

// The best first, up to one with no target.
extern const TargetBuild builds[];

// One thread's part in a call.
typedef struct {
  _Alignas(CACHE_LINE) atomic_int claimed;  // How many of its chunks of the current loop are taken.
  _Alignas(CACHE_LINE) struct Block* scratch;
} Seat;

typedef struct {
  Launcher launch;
  int size;
  Seat* seats;
} Team;

// team.c. The calling thread's kernels use this team, until it is NULL again.
void use_team(const Team* team);
void free_scratch(Seat* seat);

// execute.c
typedef struct {
  DLDevice device;
  char *weights, *arena;  // With no arena, the instance gives one.
  void* const* ports;
  Launcher launch;
  int threads;
} Call;

struct Instance {
  const TargetBuild* build;
  const Pool* pool;
  int cores;
  void* mapping;
  size_t mapped;
  char* weights;
  atomic_int file;
  _Atomic int64_t file_size, file_modified;
  _Atomic(struct Workspace*) idle[256];
};

RunStatus execute(Instance* instance, const Call* call);

// errors.c. A kind is the name of a Python exception, as in TVM.
__attribute__((format(printf, 2, 3))) RunStatus fail(const char* kind, const char* format, ...);
RunStatus status_of_error(void);
extern _Thread_local const char* error_kind;

#endif
