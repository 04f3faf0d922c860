// Callers hand plain memory to the workers and take it back, as kernels do, for ThreadSanitizer to watch.
#include "pool.c"
#include "cpu/team.c"

enum { TASKS = 64, THREADS = 4 };

RunStatus fail(const char* kind, const char* format, ...) { abort(); }

typedef struct {
  int from[TASKS], to[TASKS];
} Layer;

static int kernel(int number, Group* group, void* closure) {
  Layer* layer = closure;
  int* scratch = __TVMBackendAllocWorkspace(1, 0, sizeof *scratch, 0, 32);
  for (int64_t run; (run = bridge_claim_tasks(TASKS)) >= 0;) {
    for (int task = run >> 32; task < (int)run; ++task) {
      *scratch = layer->from[(7 * task + 3) % TASKS];
      layer->to[task] = *scratch + 1;
      if (task % 16 == 0) sched_yield();
    }
  }
  return __TVMBackendFreeWorkspace(1, 0, scratch);
}

static void* call(void* unused) {
  Seat seats[THREADS] = {0};
  Layer layer = {0};
  use_team(&(Team){bridge_library_pool.launch, THREADS, seats});
  for (int turn = 1; turn <= 300; ++turn) {
    bridge_library_pool.enter(THREADS);
    if (__TVMBackendParallelLaunch(kernel, &layer, 0)) abort();
    bridge_library_pool.leave();
    for (int task = 0; task < TASKS; ++task) {
      if ((layer.from[task] = layer.to[task]) != turn) abort();
    }
    if (turn % 20 == 0) usleep(1000);  // The workers fall asleep.
  }
  return NULL;
}

int main(void) {
  pthread_t other;
  return pthread_create(&other, NULL, call, NULL) || call(NULL) || pthread_join(other, NULL);
}
