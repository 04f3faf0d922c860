// Map the weights, and give a launch its arguments. cpu/ or cuda/ makes the launches in order.
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "library.h"

_Thread_local Observer observer;

void bridge_library_observe(Observer chosen) { observer = chosen; }

int make_launch(const Launch* launch, const Call* call, char* arena, const int64_t* sizes, Observer watching) {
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
bool file_changed(const Instance* instance) {
  struct stat now;
  if (instance->file < 0) return false;
  return fstat(instance->file, &now) || now.st_size != instance->file_size ||
         now.st_mtim.tv_sec * INT64_C(1000000000) + now.st_mtim.tv_nsec != instance->file_modified;
}

RunStatus refuse_state(void) {
  return fail("IndexError", "This model keeps state from one call to the next, so it runs only in a session. Use "
                            "session() in Python, or bridge_session_open in C");
}

RunStatus find_sizes(const Phase* phase, const Schedule* schedule, const int64_t* extents, int64_t* sizes) {
  if (find_axes(phase, extents, sizes)) return RUN_BAD_VALUE;
  evaluate(schedule->program, phase->axes.count, sizes);  // The conditions keep every tensor, and so these, in range.
  return RUN_DONE;
}

void undo_launches(const Schedule* schedule, const Launch* end, const Call* call, char* arena, const int64_t* sizes) {
  while (end > schedule->launches) {
    Launch back = *--end;
    if ((back.arguments = back.undoing)) make_launch(&back, call, arena, sizes, NULL);
  }
}

RunStatus execute(Instance* instance, const Call* call) {
  if (!call->phase && bridge_library_keeps_state) return refuse_state();
  if (file_changed(instance)) return RUN_FILE_CHANGED;
  error_kind = NULL;
  return make_launches(instance, call->phase ? call->phase : phases, call);
}

Instance* bridge_library_open(int build, int file, int64_t offset, int64_t size, const Pool* pool, int cores) {
  Instance* instance = calloc(1, sizeof *instance);
  if (!instance) return fail("MemoryError", "There is not enough memory"), NULL;
  instance->build = &builds[build], instance->pool = pool, instance->cores = cores, instance->file = -1;
  if (!(instance->weights_size = size)) return instance;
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

void bridge_library_close(Instance* instance) {
  release_device(instance);
  if (instance->mapped) munmap(instance->mapping, instance->mapped);
  free(instance);
}
