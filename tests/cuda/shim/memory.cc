// Checks on every access that a kernel makes. GCC's thread sanitizer inserts the calls; its library is not used.
#include <algorithm>
#include <cstring>
#include <map>

#include "machine.h"
// After the standard headers, whose names it would change.
#include "device.h"

namespace shim {
std::vector<Range> arguments;
long bank_conflicts;

namespace {
constexpr int kShared = 1 << 18, kGap = 1024, kMany = -1;
alignas(128) char shared_memory[kShared];
std::map<int, Range> declared;
long dynamic_size, used;
int first_phase;

struct History {
  int written = -1, writer, read = -1, reader;
  bool in_flight;
} histories[kShared];

void check_shared(const char* at, long size, bool writes) {
  auto holds = [&](auto& each) { return each.second.holds(at, size); };
  if (std::none_of(declared.begin(), declared.end(), holds)) fail("an access is out of bounds in shared memory");
  const int thread = current->number;
  for (History *byte = histories + (at - shared_memory), *end = byte + size; byte < end; ++byte) {
    const bool is_set = byte->written >= first_phase;
    if (is_set && byte->in_flight) fail("a race with a cp.async that has not been awaited");
    if (byte->written == phase && byte->writer != thread) fail("a race: no barrier follows another thread's write");
    if (writes) {
      if (byte->read == phase && byte->reader != thread) fail("a race: no barrier follows another thread's read");
      byte->written = phase, byte->writer = thread, byte->in_flight = false;
    } else {
      if (!is_set) fail("a race, or a gap: shared memory is read before it is written");
      byte->reader = byte->read == phase && byte->reader != thread ? kMany : thread;
      byte->read = phase;
    }
  }
  current->accesses.push_back({unsigned(at - shared_memory), int(size)});
}
}  // namespace

void begin_block(long dynamic_shared) {
  declared.clear();
  dynamic_size = dynamic_shared, used = kGap, first_phase = ++phase;
}

void* shared(int declaration, long size) {
  if (!declared.count(declaration)) {
    declared[declaration] = {shared_memory + used, size ? size : dynamic_size, true};
    used += (declared[declaration].size / kGap + 2) * kGap;
  }
  return const_cast<char*>(declared[declaration].start);
}

unsigned shared_address(const void* pointer) {
  const long address = static_cast<const char*>(pointer) - shared_memory;
  if (address < 0 || address >= kShared) fail("an address is out of bounds for shared memory");
  return address;
}

char* shared_pointer(unsigned address) { return shared_memory + address; }

void set_in_flight(unsigned address, int size, bool in_flight) {
  for (History* byte = histories + address; size--; ++byte) byte->in_flight = in_flight, byte->written = phase;
}

void check(const void* pointer, long size, bool writes) {
  const char* at = static_cast<const char*>(pointer);
  if (reinterpret_cast<uint64_t>(at) % size) fail("an access of " + std::to_string(size) + " bytes is misaligned");
  if (current->stack.holds(at, size)) return;
  if (at >= shared_memory && at < shared_memory + kShared) return check_shared(at, size, writes);
  for (const Range& range : arguments) {
    if (range.holds(at, size) && (range.writable || !writes)) return;
  }
  fail(writes ? "a write is out of bounds" : "a read is out of bounds");
}

void move(void* to, const void* from, int size) {
  check(from, size, false), check(to, size, true);
  memcpy(to, from, size);
}

// The lanes that together ask for 128 bytes are served at once, unless two want different words of one bank.
// Lanes that took different paths cannot be paired up, and are passed over.
void count_bank_conflicts(Thread* lanes, int count) {
  const size_t accesses = lanes[0].accesses.size();
  auto keeps_up = [&](Thread& each) { return each.accesses.size() == accesses; };
  const bool in_step = std::all_of(lanes, lanes + count, keeps_up);
  for (size_t number = 0; in_step && number < accesses; ++number) {
    const int together = 128 / std::max(lanes[0].accesses[number].size, 4);
    for (int first = 0; first < count; first += together) {
      unsigned served[32] = {};
      for (int lane = first; lane < std::min(first + together, count); ++lane) {
        const Access access = lanes[lane].accesses[number];
        for (unsigned word = access.address / 4; word * 4 < access.address + access.size; ++word) {
          bank_conflicts += served[word % 32] && served[word % 32] != word;
          served[word % 32] = word;
        }
      }
    }
  }
  for (int lane = 0; lane < count; ++lane) lanes[lane].accesses.clear();
}
}  // namespace shim

#define HOOKS(size)                                                               \
  extern "C" void __tsan_read##size(void* at) { shim::check(at, size, false); } \
  extern "C" void __tsan_write##size(void* at) { shim::check(at, size, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
extern "C" void __tsan_init() {}
extern "C" void __tsan_read_range(char* at, long size) {
  while (size--) shim::check(at++, 1, false);
}
extern "C" void __tsan_write_range(char* at, long size) {
  while (size--) shim::check(at++, 1, true);
}
extern "C" void __ubsan_handle_out_of_bounds(void*, void*) { shim::fail("an index is out of bounds in a local array"); }
