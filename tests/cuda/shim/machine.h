// The state of the one block that is running.
#pragma once

#include <csetjmp>
#include <string>
#include <vector>

namespace shim {
constexpr int kWarp = 32;

struct Range {
  const char* start;
  long size;
  bool writable;
  bool holds(const char* at, long count) const { return at >= start && at + count <= start + size; }
};

struct Copy {
  unsigned to;
  const char* from;
  int size, group;
};

struct Access {
  unsigned address;
  int size;
};

struct Thread {
  enum State { kReady, kAtBarrier, kAtWarp, kDone } state;
  int number;
  jmp_buf context;
  Range stack;
  std::vector<Copy> copies;      // Those of cp.async that have not landed.
  int groups;                    // How many it has committed.
  std::vector<Access> accesses;  // To shared memory, since its warp last met.
  void* operands;                // Of the warp-wide instruction that it waits at.
  void (*instruction)(void** operands);
};

extern Thread* current;
extern int phase;  // Counts blocks and barriers. Nothing orders the accesses of two threads in one phase.
extern std::vector<Range> arguments;
extern long bank_conflicts;

[[noreturn]] void fail(const std::string& what);
// Wait for all 32 lanes, and run the instruction once on the operands of them all.
void with_warp(void (*instruction)(void** operands), void* operands);
// Returns what went wrong, or nothing.
std::string run_grid(void (*kernel)(void**), void** parameters, const unsigned* grid, const unsigned* block,
                     long dynamic_shared);

void begin_block(long dynamic_shared);
void check(const void* at, long size, bool writes);
char* shared_pointer(unsigned address);
void set_in_flight(unsigned address, int size, bool in_flight);
void count_bank_conflicts(Thread* lanes, int count);
}  // namespace shim
