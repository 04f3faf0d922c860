// The part of the CUDA driver and runtime that TVM calls. A module's image is the path of a host library.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <map>

#include "machine.h"

using namespace shim;

namespace {
struct Kernel {  // The translator writes one for each kernel.
  void (*entry)(void**);
  int pointers, most_threads;
  long most_dynamic_shared;
};

struct Launch {  // CUlaunchConfig
  unsigned grid[3], block[3], dynamic_shared;
};

constexpr int kFailed = 719, kMajor = 75, kMinor = 76, kMostDynamicShared = 8;
int arch = 90;
std::string error;
std::map<const char*, Range> allocations, tensors;

int failed(const std::string& what) { return error = what, kFailed; }
long shared_limit() { return 1024 * (arch == 75 ? 64 : arch == 80 ? 163 : arch == 90 ? 227 : 99); }
}  // namespace

extern "C" {
void shim_set_arch(int number) { arch = number; }
long shim_take_bank_conflicts() {
  const long count = bank_conflicts;
  return bank_conflicts = 0, count;
}
// An allocation holds many tensors, so the caller says how large the next launches' tensors really are.
void shim_forget_tensors() { tensors.clear(); }
void shim_declare_tensor(char* start, long size, int is_output) {
  if (is_output) memset(start, 0xA5, size);
  if (!tensors.count(start) || tensors[start].size < size) tensors[start] = {start, size, bool(is_output)};
}

int cudaMalloc(char** pointer, size_t size) {
  *pointer = static_cast<char*>(aligned_alloc(256, size / 256 * 256 + 256));
  memset(*pointer, 0xA5, size);
  allocations[*pointer] = {*pointer, long(size), true};
  return 0;
}
int cudaFree(char* pointer) { return allocations.erase(pointer), free(pointer), 0; }
int cudaMemcpyAsync(void* to, const void* from, size_t size) { return memcpy(to, from, size), 0; }
int cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = 1L << 34, 0; }
int cudaGetDevice(int* device) { return *device = 0; }
int cudaGetDeviceCount(int* count) { return *count = 1, 0; }
int cudaDeviceGetAttribute(int* value, int attribute) {
  *value = attribute == kMajor ? arch / 10 : arch % 10;
  return attribute == kMajor || attribute == kMinor ? 0 : failed("the shim lacks this attribute");
}
int cuDeviceGetName(char* name) { return strcpy(name, "host shim"), 0; }
const char* cudaGetErrorName() { return error.c_str(); }
const char* cudaGetErrorString() { return error.c_str(); }
int cuGetErrorName(int, const char** name) { return *name = error.c_str(), 0; }
int cuGetErrorString(int, const char** name) { return *name = error.c_str(), 0; }

int cuModuleLoadData(void** module, const char* image) {
  return (*module = dlopen(strchr(image, '/'), RTLD_NOW)) ? 0 : failed(dlerror());
}
int cuModuleGetFunction(void** kernel, void* module, const char* name) {
  return (*kernel = dlsym(module, (std::string("shim_") + name).c_str())) ? 0 : failed(dlerror());
}
int cuFuncSetAttribute(Kernel* kernel, int attribute, int value) {
  if (attribute != kMostDynamicShared || value > shared_limit()) return failed("too much shared memory");
  return kernel->most_dynamic_shared = value, 0;
}

int cuLaunchKernelEx(const Launch* launch, Kernel* kernel, void** parameters) {
  const unsigned *grid = launch->grid, *block = launch->block;
  const long threads = long(block[0]) * block[1] * block[2];
  if (!threads || threads > kernel->most_threads || threads > 1024 || block[2] > 64) return failed("a bad block size");
  if (!grid[0] || !grid[1] || !grid[2] || grid[1] > 65535 || grid[2] > 65535) return failed("a bad grid size");
  if (launch->dynamic_shared > kernel->most_dynamic_shared) return failed("too much shared memory");
  arguments.clear();
  for (int number = 0; number < kernel->pointers; ++number) {
    char* start = *static_cast<char**>(parameters[number]);
    const auto after = allocations.upper_bound(start);
    if (after == allocations.begin() || !std::prev(after)->second.holds(start, 0)) {
      return failed("an argument is not memory of the card");
    }
    arguments.push_back(tensors.count(start) ? tensors[start] : std::prev(after)->second);
  }
  const std::string fault = run_grid(kernel->entry, parameters, grid, block, launch->dynamic_shared);
  return fault.empty() ? 0 : failed(fault);
}

#define DONE(name) \
  int name() { return 0; }
#define ABSENT(name) \
  int name() { return failed("the shim lacks " #name); }
DONE(cudaSetDevice) DONE(cudaStreamSynchronize) DONE(cudaGetLastError) DONE(cudaPeekAtLastError) DONE(cuModuleUnload)
ABSENT(cudaEventCreate) ABSENT(cudaEventDestroy) ABSENT(cudaEventElapsedTime) ABSENT(cudaEventRecord)
ABSENT(cudaEventSynchronize) ABSENT(cudaFreeHost) ABSENT(cudaMallocHost) ABSENT(cudaGetDeviceProperties)
ABSENT(cudaGraphDestroy) ABSENT(cudaGraphExecDestroy) ABSENT(cudaGraphInstantiate) ABSENT(cudaGraphLaunch)
ABSENT(cudaMemcpyPeerAsync) ABSENT(cudaStreamBeginCapture) ABSENT(cudaStreamEndCapture) ABSENT(cudaStreamCreate)
ABSENT(cudaStreamCreateWithFlags) ABSENT(cudaStreamDestroy) ABSENT(cudaStreamWaitEvent) ABSENT(cuTensorMapEncodeTiled)
}
