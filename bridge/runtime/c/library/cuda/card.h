// What the files that drive a card share.
#ifndef BRIDGE_CARD_H_
#define BRIDGE_CARD_H_

#include <pthread.h>

#include "../library.h"
#include "driver.h"

// driver.c. These two fail with the driver's reason.
RunStatus open_driver(void);
RunStatus checked(CUresult result, const char* function);
#define DRIVER(name, ...) checked(driver.name(__VA_ARGS__), #name)
// Returns from the function unless the status is RUN_DONE.
#define TRY(status)                       \
  do {                                    \
    const RunStatus tried = (status);     \
    if (tried != RUN_DONE) return tried;  \
  } while (0)
// Whether this is a forked child of the process that opened the driver. It must not call it, even to clean up.
bool is_forked(void);

// nvrtc.c, for a build that holds only source. The caller frees the cubin.
RunStatus open_nvrtc(void);
RunStatus compile_source(const DeviceCode* code, int arch, char** cubin);

// cards.c
typedef struct {
  CUfunction handle;
  atomic_bool may_use_shared;  // Whether the driver has been told of its dynamic shared memory.
} Function;

typedef struct {
  CUmodule handle;
  Function* functions;
} Module;

// A model on one card.
typedef struct Card {
  int number;
  CUcontext context;
  const TargetBuild* build;
  char* weights;
  pthread_mutex_t lock;  // For `idle`.
  struct Workspace* idle;
  Module modules[];  // One for each of the build's codes.
} Card;

// Where the calling thread's calls run.
extern _Thread_local struct Place {
  int number;
  CUstream stream;
  bool waits;
  Card* card;  // From `enter_card` to `leave_card`, which may nest.
  int depth;
} here;

// The card whose memory this is, or -1.
int card_of(const void* data);
// The card that a call with these ports names, or -1.
int card_asked_for(void* const* ports);
// Makes the card's context current, after loading the model onto it if this is the first time.
RunStatus enter_card(Instance* instance, int number);
RunStatus leave_card(RunStatus status);
// For cleaning up, which may happen on any thread at any time. If it is true, `pop_context` must follow.
bool push_context(const Card* card);
void pop_context(void);
static inline RunStatus copy(void* to, const void* from, size_t size) {
  return size ? DRIVER(cuMemcpyAsync, (CUdeviceptr)to, (CUdeviceptr)from, size, here.stream) : RUN_DONE;
}

// recording.c. The host's part of a kernel only writes down its launches, so it can be run again.
typedef struct {
  int64_t* items;
  size_t count, room;
} Words;

// A launch among the words. Each argument takes one, in whose low bytes a narrower one lies.
typedef struct {
  int64_t function, blocks, threads[3], shared, count, arguments[];
} Record;

static inline const int64_t* after(const Record* record) { return record->arguments + record->count; }

typedef struct {
  Words launches;
  Words checks;        // The kind and the message of each one's error.
  size_t last_check;   // Where the last launch that makes one ends.
  bool is_checking;    // Whether the next launch makes one.
  Store scratch;       // On the card. A kernel's own, so each starts at its beginning.
  size_t scratch_used, scratch_needed;
  Store verdicts;      // In the host's memory, which the card writes: an int32 for each check.
  RunStatus status;
} Recording;

extern _Thread_local Recording* recording;
bool append(Words* words, const int64_t* items, size_t count);

// replay.c
typedef struct {
  Words last, held;  // The launches of the last call, and those of the graph.
  CUgraph graph;
  CUgraphExec executable;
  CUgraphNode* nodes;
  int streak, rebuilds;
} Replay;

RunStatus launch_each(const int64_t* first, const int64_t* end);
// As one graph, where the calls before made nearly the same launches.
RunStatus replay(Replay* replay, const int64_t* first, const int64_t* end);
void release_replay(Replay* replay);

// launches.c
void release_workspaces(Card* card);

#endif
