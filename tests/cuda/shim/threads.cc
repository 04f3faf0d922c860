// A block's threads as coroutines. A warp runs as far as it can before the next starts, as a card may let it.
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>

#include "machine.h"
// After the standard headers, whose names it would change.
#include "device.h"

namespace shim {
Thread* current;
int phase;

namespace {
constexpr int kMostThreads = 1024, kStack = 1 << 18;
Thread threads[kMostThreads];
jmp_buf scheduler, launcher;
Dim block_size, block_number;
void (*kernel)(void**);
void** parameters;
std::string error;

void wait(Thread::State state) {
  current->state = state;
  if (!_setjmp(current->context)) _longjmp(scheduler, 1);
}

void thread_main() {
  for (;;) {
    wait(Thread::kDone);
    kernel(parameters);
  }
}

void start(Thread& thread) {
  if (!thread.stack.start) thread.stack = {static_cast<char*>(malloc(kStack)), kStack, true};
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {const_cast<char*>(thread.stack.start), 0, kStack};
  makecontext(&context, thread_main, 0);
  current = &thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

void resume(Thread& thread) {
  current = &thread;
  if (!_setjmp(scheduler)) _longjmp(thread.context, 1);
}

void run_warp(Thread* lanes, int count) {
  for (;;) {
    int waiting = 0;
    void* operands[kWarp] = {};
    for (int lane = 0; lane < count; ++lane) {
      if (lanes[lane].state == Thread::kReady) resume(lanes[lane]);
      waiting += lanes[lane].state == Thread::kAtWarp;
      operands[lane] = lanes[lane].operands;
    }
    count_bank_conflicts(lanes, count);
    if (!waiting) return;
    for (int lane = 0; lane < count; ++lane) {
      if (waiting < count || lanes[lane].instruction != lanes[0].instruction) fail("a warp has diverged");
      lanes[lane].state = Thread::kReady;
    }
    lanes[0].instruction(operands);
  }
}

void run_block(int count) {
  for (int number = 0; number < count; ++number) {
    Thread& thread = threads[number];
    thread.number = number, thread.groups = 0;
    thread.copies.clear(), thread.accesses.clear();
  }
  for (int done = 0; done < count; ++phase) {
    if (done) fail("only some threads reached a barrier");
    for (int number = 0; number < count; ++number) threads[number].state = Thread::kReady;
    for (int first = 0; first < count; first += kWarp) run_warp(threads + first, std::min(kWarp, count - first));
    done = std::count_if(threads, threads + count, [](Thread& each) { return each.state == Thread::kDone; });
  }
}

Dim position(unsigned number, Dim size) {
  return {number % size.x, number / size.x % size.y, number / size.x / size.y};
}
}  // namespace

Dim thread_index() { return position(current->number, block_size); }
Dim block_index() { return block_number; }
int lane() { return current->number % kWarp; }
void barrier() { wait(Thread::kAtBarrier); }

int barrier_and(int condition) {
  static int last_false[2] = {-1, -1};  // A thread may reach the next barrier before another has read this one's.
  const int own = phase;
  if (!condition) last_false[own % 2] = own;
  barrier();
  return last_false[own % 2] != own;
}

void with_warp(void (*instruction)(void**), void* operands) {
  current->instruction = instruction, current->operands = operands;
  wait(Thread::kAtWarp);
}

void fail(const std::string& what) {
  error = what + " (block " + std::to_string(block_number.x) + ", thread " + std::to_string(current->number) + ")";
  _longjmp(launcher, 1);
}

std::string run_grid(void (*function)(void**), void** given, const unsigned* grid, const unsigned* block,
                     long dynamic_shared) {
  kernel = function, parameters = given, block_size = {block[0], block[1], block[2]};
  const int count = block[0] * block[1] * block[2];
  for (int number = 0; number < count; ++number) start(threads[number]);
  if (_setjmp(launcher)) return error;
  for (unsigned number = 0; number < grid[0] * grid[1] * grid[2]; ++number) {
    block_number = position(number, {grid[0], grid[1], grid[2]});
    begin_block(dynamic_shared);
    run_block(count);
  }
  return "";
}
}  // namespace shim
