// Load the weights, and make a model's launches in order.
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "library.h"

// Memory that a large call took is given back after this many in a row that need far less.
#define PATIENCE 256
#define WORTH_RETURNING (16 << 20)
#define COUNT(array) (sizeof(array) / sizeof *(array))

// The memory of one call in flight. It is kept for the next, whichever thread makes that.
typedef struct Workspace {
  char* arena;
  size_t arena_size;
  int threads, small_calls;
  Seat seats[];
} Workspace;

static _Thread_local Observer observer;

void bridge_library_observe(Observer chosen) { observer = chosen; }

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

static int make_launch(const Launch* launch, const Call* call, char* arena, const int64_t* sizes, Observer watching) {
  DLTensor tensors[launch->count];
  TVMFFIAny values[launch->count], result = {0};
  int count = 0, ranks = 1;
  for (int i = 0; i < launch->count; ++i) ranks += launch->arguments[i].ndim;
  int64_t extents[ranks], *shape = extents;
  bool has_work = false;
  for (int i = 0; i < launch->count; ++i) {
    const Argument* each = &launch->arguments[i];
    const int64_t offset = value_of(each->offset, sizes);
    if (each->memory == SIZE) {
      values[i] = (TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = offset};
      continue;
    }
    char* start = each->memory == WEIGHTS ? call->weights
                  : each->memory == ARENA ? arena
                                          : call->ports[each->memory - PORTS];
    tensors[count] = (DLTensor){start + offset, call->device, each->ndim, each->dtype, shape, 0, 0};
    values[i] = (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = &tensors[count++]};
    bool is_empty = false;
    for (int axis = 0; axis < each->ndim; ++axis) is_empty |= !(*shape++ = value_of(each->shape[axis], sizes));
    has_work |= !is_empty && i >= launch->count - launch->outputs;
  }
  if (watching) watching(tensors, count, launch->outputs);
  return has_work ? launch->kernel(NULL, values, launch->count, &result) : 0;
}

// A mapping follows its file, so writing over an artifact would change a running model's weights.
static bool file_changed(const Instance* instance) {
  struct stat now;
  if (instance->file < 0) return false;
  return fstat(instance->file, &now) || now.st_size != instance->file_size ||
         now.st_mtim.tv_sec * INT64_C(1000000000) + now.st_mtim.tv_nsec != instance->file_modified;
}

RunStatus refuse_state(void) {
  return fail("IndexError", "This model keeps state from one call to the next, so it runs only in a session. Use "
                            "session() in Python, or bridge_session_open in C");
}

RunStatus execute(Instance* instance, const Call* call) {
  if (!call->phase && bridge_library_keeps_state) return refuse_state();
  if (file_changed(instance)) return RUN_FILE_CHANGED;
  const Phase* phase = call->phase ? call->phase : phases;
  const Schedule* schedule = &instance->build->schedules[phase - phases];
  int64_t sizes[phase->axes.count + schedule->program.count + 1];
  if (find_axes(phase, call->extents, sizes)) return RUN_BAD_VALUE;
  evaluate(schedule->program, phase->axes.count, sizes);  // The conditions keep every tensor, and so these, in range.
  const size_t arena_size = call->arena ? 0 : value_of(schedule->arena_size, sizes);
  Workspace* space = take_workspace(instance, arena_size, call->threads);
  if (!space) return fail("MemoryError", "There is not enough memory for %zu bytes of activations", arena_size);
  const Team team = {call->launch, call->threads, space->seats};
  const Observer watching = observer;
  char* arena = call->arena ? call->arena : space->arena;
  const Launch* launch = schedule->launches;
  error_kind = NULL;
  use_team(&team);
  while (launch->kernel && !make_launch(launch, call, arena, sizes, watching)) ++launch;
  const bool failed = launch->kernel;
  const RunStatus status = file_changed(instance) ? RUN_FILE_CHANGED : failed ? status_of_error() : RUN_DONE;
  while (status != RUN_DONE && launch > schedule->launches) {
    Launch back = *--launch;
    if ((back.arguments = back.undoing)) make_launch(&back, call, arena, sizes, NULL);
  }
  use_team(NULL);
  if (watching) watching(NULL, 0, 0);
  // A kernel that fails does not give its scratch memory back.
  for (int i = 0; failed && i < space->threads; ++i) free_scratch(&space->seats[i]);
  keep_workspace(instance, space);
  return status;
}

Instance* bridge_library_open(int build, int file, int64_t offset, int64_t size, const Pool* pool, int cores) {
  Instance* instance = calloc(1, sizeof *instance);
  if (!instance) return fail("MemoryError", "There is not enough memory"), NULL;
  instance->build = &builds[build], instance->pool = pool, instance->cores = cores, instance->file = -1;
  if (!size) return instance;
  const int64_t skipped = offset % sysconf(_SC_PAGESIZE);
  instance->mapped = skipped + size;
  instance->mapping = mmap(NULL, instance->mapped, PROT_READ, MAP_PRIVATE, file, offset - skipped);
  if (instance->mapping == MAP_FAILED) {
    fail("OSError", "Cannot map the model's weights: %s", strerror(errno));
    return free(instance), NULL;
  }
  instance->weights = (char*)instance->mapping + skipped;
  return instance;
}

void bridge_library_watch(Instance* instance, int file, int64_t size, int64_t modified) {
  instance->file_size = size;
  instance->file_modified = modified;
  instance->file = file;
}

RunStatus bridge_library_run(Instance* instance, int threads, void* const* tensors) {
  return bridge_library_run_shaped(instance, threads, tensors, NULL);
}

RunStatus bridge_library_run_shaped(Instance* instance, int threads, void* const* tensors, const int64_t* extents) {
  return run_phase(instance, NULL, threads, tensors, extents);
}

RunStatus run_phase(Instance* instance, const Phase* phase, int threads, void* const* ports, const int64_t* extents) {
  const Call call = {{kDLCPU, 0}, instance->weights, NULL, ports, instance->pool->launch, threads, extents, phase};
  instance->pool->enter(threads > instance->cores ? threads : instance->cores);
  const RunStatus status = execute(instance, &call);
  instance->pool->leave();
  return status;
}

void bridge_library_close(Instance* instance) {
  for (size_t i = 0; i < COUNT(instance->idle); ++i) free_workspace(instance->idle[i]);
  if (instance->mapped) munmap(instance->mapping, instance->mapped);
  free(instance);
}
