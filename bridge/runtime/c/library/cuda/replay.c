// Put recorded launches on the stream: one by one, or as a CUDA graph once calls repeat themselves.
//
// A graph's nodes are changed in place where their arguments or grids differ. So a static model changes only those
// that touch the caller's tensors, and a decoder's step only those that depend on its length.
#include <stdlib.h>
#include <string.h>

#include "card.h"

#define FEWEST_NODES 4
#define MOST_PATIENCE 6  // As a power of two.

#define EACH(record, first, end) \
  for (const Record* record = (const Record*)(first); (const int64_t*)record < (end); record = (const Record*)after(record))

static KernelNode node_of(const Record* record, void** arguments) {
  for (int i = 0; i < record->count; ++i) arguments[i] = (void*)&record->arguments[i];
  const int64_t* threads = record->threads;
  return (KernelNode){(CUfunction)record->function, record->blocks, 1, 1, threads[0], threads[1], threads[2],
                      record->shared, arguments};
}

RunStatus launch_each(const int64_t* first, const int64_t* end) {
  EACH(record, first, end) {
    void* arguments[record->count + 1];
    const KernelNode node = node_of(record, arguments);
    TRY(DRIVER(cuLaunchKernel, node.func, node.gridDimX, 1, 1, node.blockDimX, node.blockDimY, node.blockDimZ,
               node.sharedMemBytes, here.stream, arguments, NULL));
  }
  return RUN_DONE;
}

static bool differs(const Record* record, const int64_t* other) {
  return memcmp(record, other, (const char*)after(record) - (const char*)record);
}

// How many launches differ from the earlier ones, or -1 if they are not of the same kernels.
static int changes(const Words* earlier, const int64_t* first, const int64_t* end) {
  if (earlier->count != (size_t)(end - first)) return -1;
  int count = 0;
  EACH(record, first, end) {
    const int64_t* old = earlier->items + ((const int64_t*)record - first);
    if (*old != record->function) return -1;
    count += differs(record, old);
  }
  return count;
}

static RunStatus keep(Words* words, const int64_t* first, const int64_t* end) {
  words->count = 0;
  return append(words, first, end - first) ? RUN_DONE : fail("MemoryError", "There is not enough memory");
}

// A launch that is in flight still finishes.
static void drop_graph(Replay* replay) {
  if (replay->executable) driver.cuGraphExecDestroy(replay->executable);
  if (replay->graph) driver.cuGraphDestroy(replay->graph);
  free(replay->nodes);
  replay->executable = replay->graph = replay->nodes = NULL, replay->held.count = 0;
}

static RunStatus build_graph(Replay* replay, const int64_t* first, const int64_t* end, int count) {
  drop_graph(replay);
  replay->rebuilds += replay->rebuilds < MOST_PATIENCE;
  CUgraphNode* next = replay->nodes = calloc(count, sizeof *next);
  if (!next) return fail("MemoryError", "There is not enough memory");
  TRY(DRIVER(cuGraphCreate, &replay->graph, 0));
  EACH(record, first, end) {
    void* arguments[record->count + 1];
    const KernelNode node = node_of(record, arguments);
    const bool follows = next > replay->nodes;
    TRY(DRIVER(cuGraphAddKernelNode_v2, next, replay->graph, follows ? next - 1 : NULL, follows, &node));
    ++next;
  }
  return DRIVER(cuGraphInstantiateWithFlags, &replay->executable, replay->graph, 0);
}

static RunStatus update_graph(Replay* replay, const int64_t* first, const int64_t* end) {
  const CUgraphNode* next = replay->nodes;
  EACH(record, first, end) {
    if (differs(record, replay->held.items + ((const int64_t*)record - first))) {
      void* arguments[record->count + 1];
      const KernelNode node = node_of(record, arguments);
      TRY(DRIVER(cuGraphExecKernelNodeSetParams_v2, replay->executable, *next, &node));
    }
    ++next;
  }
  return RUN_DONE;
}

RunStatus replay(Replay* replay, const int64_t* first, const int64_t* end) {
  int count = 0;
  EACH(record, first, end) ++count;
  if (count < FEWEST_NODES) return launch_each(first, end);
  // Changing a node costs about as much as a launch.
  const int from_last = changes(&replay->last, first, end), from_graph = changes(&replay->held, first, end);
  replay->streak = from_last >= 0 && 2 * from_last <= count ? replay->streak + (replay->streak < INT16_MAX) : 0;
  TRY(keep(&replay->last, first, end));
  // Each new graph takes a longer streak than the last, so that calls of alternating kinds do not keep building them.
  const bool is_worth = from_graph < 0 ? replay->streak >= 1 << replay->rebuilds : replay->streak || 2 * from_graph <= count;
  if (!is_worth) return launch_each(first, end);
  RunStatus status = from_graph < 0 ? build_graph(replay, first, end, count) : update_graph(replay, first, end);
  if (status == RUN_DONE) status = keep(&replay->held, first, end);
  if (status != RUN_DONE) return drop_graph(replay), status;
  return DRIVER(cuGraphLaunch, replay->executable, here.stream);
}

void release_replay(Replay* replay) {
  drop_graph(replay);
  free(replay->last.items), free(replay->held.items);
}
