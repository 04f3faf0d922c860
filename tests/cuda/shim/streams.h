// Cards, their memory and their streams. Work is done as late as it may be: when the host waits for it.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "machine.h"

namespace shim {
constexpr int kCards = 2, kHost = -1;
constexpr int kInvalid = 1, kNoMemory = 2, kNoContext = 201, kNotReady = 600, kFailed = 719;

struct Stream {
  int card;
  bool is_capturing;
  std::deque<std::function<void()>> waiting;
  long done;
  long end() const { return done + waiting.size(); }
  void finish(long until);
};

struct Event {
  int card;
  bool is_timed;
  Stream* stream;
  long position;
  std::shared_ptr<double> time;
};

struct Allocation {
  Range range;
  int card;  // kHost for memory that is pinned.
};

// What a test can ask about. See card.py.
struct Counts {
  long launches, graphs_built, graph_launches, nodes_changed, waits, allocations, modules, bank_conflicts;
};

extern Counts counts;
extern std::recursive_mutex guard;
extern std::string fault;  // The first thing that went wrong. The driver's errors all have this text.
extern double microseconds;
extern int archs[kCards];

int failed(const std::string& what, int code = kFailed);
int current_card();  // kHost with no context.
// NULL if the handle is not one of the current card's.
Stream* stream_of(void* handle);
const Allocation* allocation_at(const void* at, long size);
void finish_all();
}  // namespace shim

#define LOCKED std::lock_guard<std::recursive_mutex> locked(shim::guard)
#define WITH_CONTEXT \
  LOCKED;            \
  if (shim::current_card() == shim::kHost) return shim::failed("no context is current", shim::kNoContext)
#define ON_STREAM(handle)                        \
  WITH_CONTEXT;                                  \
  shim::Stream* stream = shim::stream_of(handle); \
  if (!stream) return shim::failed("the stream is another card's")
