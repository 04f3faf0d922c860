// The driver's functions for cards, memory, streams and events.
#include "streams.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

namespace shim {
Counts counts;
std::recursive_mutex guard;
std::string fault;
double microseconds;
int archs[kCards] = {90, 90};

namespace {
constexpr long kHeap = 1L << 38, kPage = 4096;
// All the cards' memory. The host may touch it only while a stream works, and no address is given twice.
char* const heap = static_cast<char*>(mmap(nullptr, kHeap, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
long heap_used, memory_left = kHeap;
std::map<const char*, Allocation> allocations;
Stream default_streams[kCards] = {{0}, {1}};
std::vector<Stream*> all_streams = {default_streams, default_streams + 1};
thread_local std::vector<int> contexts;
pid_t starter;

struct Unlocked {
  static inline int depth;
  Unlocked() { depth++ || mprotect(heap, kHeap, PROT_READ | PROT_WRITE); }
  ~Unlocked() { --depth || mprotect(heap, kHeap, PROT_NONE); }
};

bool is_in_heap(const void* at) { return at >= heap && at < heap + kHeap; }

int outcome() { return fault.empty() ? 0 : kFailed; }
}  // namespace

int failed(const std::string& what, int code) { return fault = fault.empty() ? what : fault, code; }

int current_card() { return contexts.empty() ? kHost : contexts.back(); }

Stream* stream_of(void* handle) {
  Stream* stream = uintptr_t(handle) <= 2 ? &default_streams[current_card()] : static_cast<Stream*>(handle);
  return stream->card == current_card() ? stream : nullptr;
}

const Allocation* allocation_at(const void* at, long size) {
  const auto after = allocations.upper_bound(static_cast<const char*>(at));
  if (after == allocations.begin()) return nullptr;
  return std::prev(after)->second.range.holds(static_cast<const char*>(at), size) ? &std::prev(after)->second : nullptr;
}

void Stream::finish(long until) {
  if (done >= until) return;
  for (Unlocked memory; done < until; waiting.pop_front(), ++done) {
    if (fault.empty()) waiting.front()();
  }
}

void finish_all() {
  for (Stream* stream : all_streams) stream->finish(stream->end());
}
}  // namespace shim

using namespace shim;

extern "C" {
void shim_set_arch(int card, int arch) { archs[card] = arch; }
void shim_limit_memory(long size) { memory_left = size; }
Counts* shim_counts() { return &counts; }
Stream* shim_new_stream(int card) { return all_streams.push_back(new Stream{card}), all_streams.back(); }
long shim_waiting_on(Stream* stream) { return stream->waiting.size(); }
void shim_set_capturing(Stream* stream, int is_capturing) { stream->is_capturing = is_capturing; }
const char* shim_take_fault() {
  static std::string taken;
  LOCKED;
  finish_all();
  return taken = fault, fault.clear(), taken.c_str();
}

int cuInit() { return starter && starter != getpid() ? 3 : (starter = getpid(), 0); }
int cuGetExportTable() { return kInvalid; }  // NVRTC asks, for its cache.
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuGetErrorString(int, const char** text) { return *text = fault.c_str(), 0; }
int cuDeviceGetCount(int* count) { return *count = kCards, 0; }
int cuDeviceGet(int* device, int number) { return *device = number, number < kCards ? 0 : kInvalid; }
int cuDeviceGetName(char* name) { return strcpy(name, "host shim"), 0; }
int cuDeviceGetAttribute(int* value, int attribute, int card) {
  const std::map<int, int> known = {{16, 108}, {39, 2048}, {75, archs[card] / 10}, {76, archs[card] % 10}, {81, 164 << 10}};
  return known.count(attribute) ? *value = known.at(attribute), 0 : failed("the shim lacks this attribute");
}

int cuDevicePrimaryCtxRetain(long* context, int card) { return *context = card + 1, 0; }
int cuCtxGetDevice(int* card) { return contexts.empty() ? kNoContext : (*card = current_card(), 0); }
int cuCtxSetCurrent(long context) { return contexts.assign(context != 0, context - 1), 0; }
int cuCtxPushCurrent_v2(long context) {
  if (starter != getpid()) abort();  // A forked child may not call the driver.
  return contexts.push_back(context - 1), 0;
}
int cuCtxPopCurrent_v2(long* context) {
  WITH_CONTEXT;
  return *context = contexts.back() + 1, contexts.pop_back(), 0;
}

int cuMemAlloc_v2(char** start, size_t size) {
  WITH_CONTEXT;
  if (!size) return failed("an allocation of no bytes", kInvalid);
  if (long(size) > memory_left) return kNoMemory;
  *start = heap + heap_used, heap_used += (size / kPage + 2) * kPage;
  Unlocked memory;
  memset(*start, 0xA5, size);
  return allocations[*start] = {{*start, long(size), true}, current_card()}, ++counts.allocations, 0;
}
// It waits for nothing, so work that still needs the memory then fails.
int cuMemFree_v2(char* start) {
  WITH_CONTEXT;
  if (!allocations.count(start)) return failed("memory is freed that was not allocated");
  madvise(start, allocations[start].range.size / kPage * kPage, MADV_DONTNEED);
  return allocations.erase(start), --counts.allocations, 0;
}
int cuMemHostAlloc(char** start, size_t size) {
  WITH_CONTEXT;
  memset(*start = new char[size], 0xA5, size);
  return allocations[*start] = {{*start, long(size), true}, kHost}, ++counts.allocations, 0;
}
int cuMemFreeHost(char* start) {
  WITH_CONTEXT;
  return allocations.erase(start), delete[] start, --counts.allocations, 0;
}
int cuPointerGetAttributes(unsigned count, const int* attributes, int** values, const char* at) {
  LOCKED;
  const Allocation* found = allocation_at(at, 0);
  for (unsigned i = 0; i < count; ++i) {
    const int kind = !found ? 0 : found->card == kHost ? 1 : 2, card = !found ? -2 : std::max(found->card, 0);
    *values[i] = attributes[i] == 2 ? kind : card;
  }
  return 0;
}

// Memory that is not pinned is read at once, and written before the call returns.
int cuMemcpyAsync(char* to, const char* from, size_t size, void* handle) {
  ON_STREAM(handle);
  const bool is_read_now = !is_in_heap(from) && !allocation_at(from, size);
  const auto read = std::make_shared<std::string>(is_read_now ? std::string(from, size) : "");
  stream->waiting.push_back([=] {
    for (const char* side : {from, const_cast<const char*>(to)}) {
      if (is_in_heap(side) && !allocation_at(side, size)) return (void)failed("a copy is out of bounds");
    }
    memcpy(to, is_read_now ? read->data() : from, size);
  });
  if (!is_in_heap(to) && !allocation_at(to, size)) stream->finish(stream->end());
  return outcome();
}
int cuMemsetD8Async(char* to, unsigned char value, size_t size, void* handle) {
  ON_STREAM(handle);
  stream->waiting.push_back([=] { allocation_at(to, size) ? (void)memset(to, value, size) : (void)failed("a fill is out of bounds"); });
  return 0;
}

int cuStreamSynchronize(void* handle) {
  ON_STREAM(handle);
  return ++counts.waits, stream->finish(stream->end()), outcome();
}
int cuStreamIsCapturing(void* handle, int* status) {
  ON_STREAM(handle);
  return *status = stream->is_capturing, 0;
}
int cuStreamWaitEvent(void* handle, Event* event) {
  ON_STREAM(handle);
  if (event->stream) stream->waiting.push_back([then = *event] { then.stream->finish(then.position); });
  return 0;
}

int cuEventCreate(Event** event, unsigned flags) {
  WITH_CONTEXT;
  return *event = new Event{current_card(), !(flags & 2)}, 0;
}
int cuEventRecord(Event* event, void* handle) {
  ON_STREAM(handle);
  if (event->card != stream->card) return failed("the event is another card's");
  stream->waiting.push_back([time = event->time = std::make_shared<double>()] { *time = microseconds; });
  return event->stream = stream, event->position = stream->end(), 0;
}
int cuEventQuery(Event* event) {
  LOCKED;
  return event->stream && event->stream->done < event->position ? kNotReady : 0;
}
int cuEventSynchronize(Event* event) {
  LOCKED;
  if (event->stream) event->stream->finish(event->position);
  return ++counts.waits, outcome();
}
int cuEventElapsedTime_v2(float* milliseconds, Event* start, Event* end) {
  LOCKED;
  for (Event* event : {start, end}) {
    if (!event->is_timed || !event->stream || cuEventQuery(event)) return failed("an event has no time");
  }
  return *milliseconds = (*end->time - *start->time) / 1000, 0;
}
int cuEventDestroy_v2(Event* event) { return delete event, 0; }

// CUDA's runtime, as far as TVM calls it.
int cudaSetDevice(int card) { return cuInit(), cuCtxSetCurrent(card + 1); }
int cudaGetDevice(int* card) { return contexts.empty() ? cudaSetDevice(*card = 0) : cuCtxGetDevice(card); }
int cudaGetDeviceCount(int* count) { return cuDeviceGetCount(count); }
int cudaDeviceGetAttribute(int* value, int attribute, int card) { return cuDeviceGetAttribute(value, attribute, card); }
int cudaMalloc(char** start, size_t size) { return cuMemAlloc_v2(start, size + !size); }
int cudaFree(char* start) {
  LOCKED;
  return finish_all(), cuMemFree_v2(start);
}
int cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = 1L << 34, 0; }
int cudaMemcpyAsync(char* to, const char* from, size_t size, int kind, void* handle) {
  if (size && kind != 2 * is_in_heap(from) + is_in_heap(to)) return failed("a copy is of the wrong kind");
  return cuMemcpyAsync(to, from, size, handle);
}
int cudaStreamSynchronize(void* handle) { return cuStreamSynchronize(handle); }
int cudaEventCreate(Event** event) { return cuEventCreate(event, 0); }
int cudaEventRecord(Event* event, void* handle) { return cuEventRecord(event, handle); }
int cudaEventSynchronize(Event* event) { return cuEventSynchronize(event); }
int cudaEventElapsedTime(float* time, Event* start, Event* end) { return cuEventElapsedTime_v2(time, start, end); }
int cudaEventDestroy(Event* event) { return cuEventDestroy_v2(event); }
const char* cudaGetErrorName() { return fault.c_str(); }
const char* cudaGetErrorString() { return fault.c_str(); }
int cuGetErrorName(int code, const char** text) { return cuGetErrorString(code, text); }

#define DONE(name) \
  int name() { return 0; }
#define ABSENT(name) \
  int name() { return failed("the shim lacks " #name); }
DONE(cudaGetLastError) DONE(cudaPeekAtLastError)
ABSENT(cudaFreeHost) ABSENT(cudaMallocHost) ABSENT(cudaGetDeviceProperties)
ABSENT(cudaGraphDestroy) ABSENT(cudaGraphExecDestroy) ABSENT(cudaGraphInstantiate) ABSENT(cudaGraphLaunch)
ABSENT(cudaMemcpyPeerAsync) ABSENT(cudaStreamBeginCapture) ABSENT(cudaStreamEndCapture) ABSENT(cudaStreamCreate)
ABSENT(cudaStreamCreateWithFlags) ABSENT(cudaStreamDestroy) ABSENT(cudaStreamWaitEvent) ABSENT(cuTensorMapEncodeTiled)
}
