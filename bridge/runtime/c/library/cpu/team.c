// Share a kernel's parallel loop among the threads of a call, and give each its scratch memory.
//
// The loop is cut into chunks, and each seat owns an unbroken run of them. A thread works through its own, which
// keeps it on the rows that it wrote in the layer before. It then claims what is left of the others'. So a worker
// that comes late, or never, delays nothing.
#include <stdlib.h>

#include "../library.h"

#define CHUNKS 8  // For each seat.

typedef struct Block {
  _Alignas(CACHE_LINE) struct Block* next;
  size_t size;
  bool is_used;
} Block;

typedef struct {
  Team team;
  Lambda lambda;
  void* closure;
  atomic_bool failed;
} Loop;

// Where one thread is in a loop.
typedef struct {
  Seat* seats;
  int size, own, moves;
  int pending;  // The chunk that the lambda was called for, until it asks for it.
} Cursor;

static _Thread_local struct {
  const Team* team;
  Seat* seat;
  Cursor* cursor;
  bool works_alone;
} mine;

void use_team(const Team* team) { mine.team = team, mine.seat = team ? team->seats : NULL; }

// Whoever takes a chunk from a seat stays until the seat has none. Joining for the last would only repeat staging.
static int next_chunk(Cursor* at) {
  for (bool is_joining = false; at->moves < at->size; ++at->moves, is_joining = true) {
    const int seat = (at->own + at->moves) % at->size;
    atomic_int* claimed = &at->seats[seat].claimed;
    if (is_joining && atomic_load_explicit(claimed, memory_order_relaxed) >= CHUNKS - 1) continue;
    const int number = atomic_fetch_add_explicit(claimed, 1, memory_order_relaxed);
    if (number < CHUNKS) return seat * CHUNKS + number;
  }
  return -1;
}

// Our kernels ask for their next tasks from inside the lambda, and so keep what they have staged.
// Gives the first task in the high half and the end in the low half, or -1.
int64_t bridge_claim_tasks(int64_t tasks) {
  Cursor* at = mine.cursor;
  if (at->size == 1) return at->moves++ ? -1 : tasks;
  const int chunks = at->size * CHUNKS;
  int chunk = at->pending >= 0 ? at->pending : next_chunk(at);
  for (at->pending = -1; chunk >= 0; chunk = next_chunk(at)) {
    // Rounded up, so that where chunks outnumber tasks, a seat's first chunk is not an empty one.
    const int64_t first = (chunk * tasks + chunks - 1) / chunks, end = ((chunk + 1) * tasks + chunks - 1) / chunks;
    if (first < end) return first << 32 | end;
  }
  return -1;
}

static int work(int seat, Group* unused, void* closure) {
  Loop* loop = closure;
  const int size = loop->team.size;
  Cursor at = {loop->team.seats, size, seat, 0, -1};
  Group chunks = {NULL, size == 1 ? 1 : size * CHUNKS};
  mine.seat = &at.seats[seat], mine.cursor = &at;
  do {
    at.pending = size == 1 ? 0 : next_chunk(&at);
    if (at.pending >= 0 && loop->lambda(at.pending, &chunks, loop->closure)) loop->failed = true;
  } while (size > 1 && at.moves < size);
  return 0;
}

// A kernel with open axes says, just before its loop, whether this call's has enough work to share.
int bridge_want_threads(int is_worth) { return mine.works_alone = !is_worth; }

static int share_loop(Lambda lambda, void* closure, int unused) {
  Loop loop = {*mine.team, lambda, closure, false};
  if (mine.works_alone) loop.team.size = 1, mine.works_alone = false;
  for (int i = 0; i < loop.team.size; ++i) atomic_store_explicit(&loop.team.seats[i].claimed, 0, memory_order_relaxed);
  if (loop.team.size == 1 ? work(0, NULL, &loop) : loop.team.launch(work, &loop, loop.team.size)) return -1;
  return loop.failed ? fail("MemoryError", "There is not enough memory for a kernel's scratch space") : 0;
}

static void* take_scratch(int device_type, int device, uint64_t size, int dtype_code, int dtype_bits) {
  Block** place = &mine.seat->scratch;
  while (*place && (*place)->is_used) place = &(*place)->next;
  if (!*place || (*place)->size < size) {
    Block* larger = aligned_alloc(CACHE_LINE, sizeof(Block) + (size / CACHE_LINE + 1) * CACHE_LINE);
    if (!larger) return fail("MemoryError", "There is not enough memory for a kernel's scratch space"), NULL;
    *larger = (Block){*place ? (*place)->next : NULL, size, false};
    free(*place);
    *place = larger;
  }
  (*place)->is_used = true;
  return *place + 1;
}

static int return_scratch(int device_type, int device, void* start) {
  ((Block*)start - 1)->is_used = false;
  return 0;
}

void free_scratch(Seat* seat) {
  for (Block* first; (first = seat->scratch); free(first)) seat->scratch = first->next;
}

// The hooks through which TVM's generated code calls its runtime. They are hidden, so no TVM loader sets them again.
Launcher __TVMBackendParallelLaunch = share_loop;
void* (*__TVMBackendAllocWorkspace)(int, int, uint64_t, int, int) = take_scratch;
int (*__TVMBackendFreeWorkspace)(int, int, void*) = return_scratch;
