// The process's workers. A caller offers a loop to those that are free, and starts on it at once. When it is done,
// it takes back the offers that nobody accepted, so it waits only for a worker that is in the middle of a task.
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "library.h"

#define MOST_WORKERS 1023
// Nanoseconds of spinning before a thread sleeps: a worker during a call and between calls, and a waiting caller.
#define SPIN_IN_CALL 300000
#define SPIN_BETWEEN_CALLS 50000
#define SPIN_FOR_WORKER 100000

enum { IDLE, ASLEEP, OFFERED, BUSY, AWAITED };

typedef struct {
  _Alignas(2 * CACHE_LINE) atomic_int state;
  // The caller that sets this has the worker, and the fields below, until it clears it.
  atomic_bool is_hired;
  bool has_started;
  int number;
  Lambda lambda;
  void* closure;
} Worker;

static Worker workers[MOST_WORKERS];
static _Alignas(2 * CACHE_LINE) atomic_int callers;
static atomic_int most_cores;
static _Thread_local int cores;

static void futex(atomic_int* word, int operation, int value) { syscall(SYS_futex, word, operation, value, NULL); }

static bool change(atomic_int* state, int from, int to) { return atomic_compare_exchange_strong(state, &from, to); }

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

// Spins for about a microsecond, or until the state is another.
static bool stays(atomic_int* state, int value) {
  for (int turn = 0; turn < 32; ++turn) {
    if (atomic_load_explicit(state, memory_order_acquire) != value) return false;
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    __asm__ volatile("isb");
#endif
  }
  return true;
}

static void await_offer(Worker* self) {
  int64_t start = 0;
  while (!change(&self->state, OFFERED, BUSY)) {
    while (stays(&self->state, IDLE)) {
      if (!start) start = now();
      if (now() - start > (callers ? SPIN_IN_CALL : SPIN_BETWEEN_CALLS)) change(&self->state, IDLE, ASLEEP);
    }
    while (self->state == ASLEEP) futex(&self->state, FUTEX_WAIT_PRIVATE, ASLEEP), start = 0;
  }
}

static void* serve(void* worker) {
  Worker* self = worker;
  // It serves every thread, so it takes the process's CPUs and not those of the thread that started it.
  cpu_set_t allowed;
  if (!sched_getaffinity(getpid(), sizeof allowed, &allowed)) sched_setaffinity(0, sizeof allowed, &allowed);
  pthread_setname_np(pthread_self(), "bridge worker");
  for (;;) {
    await_offer(self);
    self->lambda(self->number, NULL, self->closure);
    if (atomic_exchange(&self->state, IDLE) == AWAITED) futex(&self->state, FUTEX_WAKE_PRIVATE, 1);
  }
  return NULL;
}

static bool start(Worker* worker) {
  sigset_t all, before;  // Signals are for the program's own threads.
  pthread_t thread;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const bool has_started = !pthread_create(&thread, NULL, serve, worker);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (has_started) pthread_detach(thread);
  return has_started;
}

static void dismiss(Worker* worker) {
  if (!change(&worker->state, OFFERED, IDLE)) {
    for (int64_t start = 0; stays(&worker->state, BUSY);) {
      if (!start) start = now();
      if (now() - start > SPIN_FOR_WORKER) change(&worker->state, BUSY, AWAITED);
    }
    while (worker->state == AWAITED) futex(&worker->state, FUTEX_WAIT_PRIVATE, AWAITED);
  }
  atomic_store_explicit(&worker->is_hired, false, memory_order_release);
}

static int launch(Lambda lambda, void* closure, int count) {
  const int size = cores - 1, spare = cores - callers, wanted = count - 1 < spare ? count - 1 : spare;
  Worker* hired[count];
  int helpers = 0;
  for (Worker* each = workers; each < workers + size && helpers < wanted; ++each) {
    if (atomic_exchange_explicit(&each->is_hired, true, memory_order_acquire)) continue;
    hired[helpers++] = each;
    each->lambda = lambda, each->closure = closure, each->number = helpers;
    if (atomic_exchange(&each->state, OFFERED) == ASLEEP) futex(&each->state, FUTEX_WAKE_PRIVATE, 1);
    if (!each->has_started) each->has_started = start(each);
  }
  const int status = lambda(0, NULL, closure);
  while (helpers) dismiss(hired[--helpers]);
  return status;
}

// A forked child has none of the threads. It starts its own when it needs them.
static void forget_threads(void) {
  memset(workers, 0, most_cores * sizeof *workers);
  callers = 0;
}

static void prepare_for_forks(void) { pthread_atfork(NULL, NULL, forget_threads); }

static void enter(int asked) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, prepare_for_forks);
  cores = asked < MOST_WORKERS ? asked : MOST_WORKERS;
  for (int most; (most = most_cores) < cores;) change(&most_cores, most, cores);
  ++callers;
}

static void leave(void) { --callers; }

const Pool bridge_library_pool = {launch, enter, leave};
