// Make a call's launches on the CPU, in memory that is kept from call to call.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "../library.h"

// Memory that a large call took is given back after this many in a row that need far less.
#define PATIENCE 256
#define WORTH_RETURNING (16 << 20)

// The memory of one call in flight. It is kept for the next, whichever thread makes that.
typedef struct Workspace {
  char* arena;
  size_t arena_size;
  int threads, small_calls;
  Seat seats[];
} Workspace;

static void free_workspace(Workspace* space) {
  if (!space) return;
  for (int i = 0; i < space->threads; ++i) free_scratch(&space->seats[i]);
  if (space->arena_size) munmap(space->arena, space->arena_size);
  free(space);
}

static Workspace* new_workspace(size_t arena_size, int threads) {
  const size_t size = sizeof(Workspace) + threads * sizeof(Seat);
  Workspace* space = aligned_alloc(CACHE_LINE, size);
  if (!space) return NULL;
  memset(space, 0, size);
  space->threads = threads;
  if (!arena_size) return space;
  space->arena = mmap(NULL, arena_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (space->arena == MAP_FAILED) return free(space), NULL;
  space->arena_size = arena_size;
  madvise(space->arena, arena_size, MADV_HUGEPAGE);
  return space;
}

// No lock guards the idle ones: a fork could leave it held.
static Workspace* take_workspace(Instance* instance, size_t arena_size, int threads) {
  for (size_t i = 0; i < COUNT(instance->idle); ++i) {
    Workspace* space = instance->idle[i] ? atomic_exchange(&instance->idle[i], NULL) : NULL;
    if (!space) continue;
    space->small_calls = space->arena_size > 4 * arena_size + WORTH_RETURNING ? space->small_calls + 1 : 0;
    if (space->threads >= threads && space->arena_size >= arena_size && space->small_calls < PATIENCE) return space;
    free_workspace(space);
  }
  return new_workspace(arena_size, threads);
}

static void keep_workspace(Instance* instance, Workspace* space) {
  for (size_t i = 0; i < COUNT(instance->idle); ++i) {
    Workspace* none = NULL;
    if (atomic_compare_exchange_strong(&instance->idle[i], &none, space)) return;
  }
  free_workspace(space);
}

RunStatus make_launches(Instance* instance, const Phase* phase, const Call* call) {
  const Schedule* schedule = &instance->build->schedules[phase - phases];
  int64_t sizes[phase->axes.count + schedule->program.count + 1];
  if (find_sizes(phase, schedule, call->extents, sizes)) return RUN_BAD_VALUE;
  const size_t arena_size = call->arena ? 0 : value_of(schedule->arena_size, sizes);
  Workspace* space = take_workspace(instance, arena_size, call->threads);
  if (!space) return fail("MemoryError", "There is not enough memory for %zu bytes of activations", arena_size);
  const Team team = {call->launch, call->threads, space->seats};
  const Observer watching = observer;
  char* arena = call->arena ? call->arena : space->arena;
  const Launch* launch = schedule->launches;
  use_team(&team);
  while (launch->kernel && !make_launch(launch, call, arena, sizes, watching)) ++launch;
  const bool failed = launch->kernel;
  const RunStatus status = file_changed(instance) ? RUN_FILE_CHANGED : failed ? status_of_error() : RUN_DONE;
  if (status != RUN_DONE) undo_launches(schedule, launch, call, arena, sizes);
  use_team(NULL);
  if (watching) watching(NULL, 0, 0);
  // A kernel that fails does not give its scratch memory back.
  for (int i = 0; failed && i < space->threads; ++i) free_scratch(&space->seats[i]);
  keep_workspace(instance, space);
  return status;
}

RunStatus run_phase(Instance* instance, const Phase* phase, int threads, void* const* ports, const int64_t* extents) {
  const Call call = {{kDLCPU, 0}, instance->weights, NULL, ports, instance->pool->launch, threads, extents, phase};
  instance->pool->enter(threads > instance->cores ? threads : instance->cores);
  const RunStatus status = execute(instance, &call);
  instance->pool->leave();
  return status;
}

// It stays NULL where there is no TVM, and then nothing calls `run_for_tvm`.
__attribute__((weak, visibility("default"))) int TVMBackendParallelLaunch(Lambda, void*, int);

static int count_threads(int number, Group* group, void* count) {
  if (!number) *(int*)count = group->count;
  return 0;
}

RunStatus run_for_tvm(Instance* instance, Call call) {
  call.launch = TVMBackendParallelLaunch, call.threads = 1;
  if (call.launch && call.launch(count_threads, &call.threads, 0)) return error_kind = NULL, RUN_FAILED;
  return execute(instance, &call);
}

void release_device(Instance* instance) {
  for (size_t i = 0; i < COUNT(instance->idle); ++i) free_workspace(instance->idle[i]);
}
