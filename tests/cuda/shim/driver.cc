// The driver's functions for modules, launches and graphs.
#include <dlfcn.h>

#include <algorithm>
#include <cstring>

#include "streams.h"

using namespace shim;

namespace {
struct Kernel {  // The translator writes one for each kernel.
  void (*entry)(void**);
  const char* sizes;  // A digit for each parameter. A pointer has a star.
  int most_threads;
};

struct Module {
  void* library;
  int card;
};

struct Function {
  const Kernel* kernel;
  int card;
  long most_dynamic_shared = 48 * 1024;
};

struct Node {  // CUDA_KERNEL_NODE_PARAMS
  const Function* function;
  unsigned grid[3], block[3], dynamic_shared;
  void** parameters;
};

// A node with copies of its arguments.
struct Launch {
  Node node;
  std::vector<uint64_t> values;
};

typedef std::vector<Launch> Graph;

constexpr int kMostDynamicShared = 8;
std::map<const char*, Range> tensors;
const char* (*translate)(const void* image, int arch);

long shared_limit(int arch) { return 1024 * (arch == 75 ? 64 : arch == 80 ? 163 : arch == 90 ? 227 : 99); }

int prepare(const Node& node, Launch* launch) {
  const unsigned *grid = node.grid, *block = node.block;
  const long threads = long(block[0]) * block[1] * block[2];
  if (node.function->card != current_card()) return failed("the function is another card's");
  if (!threads || threads > node.function->kernel->most_threads || threads > 1024 || block[2] > 64) return failed("a bad block size");
  if (!grid[0] || !grid[1] || !grid[2] || grid[0] >> 31 || grid[1] > 65535 || grid[2] > 65535) return failed("a bad grid size");
  if (node.dynamic_shared > node.function->most_dynamic_shared) return failed("too much shared memory");
  const char* sizes = node.function->kernel->sizes;
  launch->node = node, launch->values.assign(strlen(sizes), 0);
  for (int i = 0; sizes[i]; ++i) memcpy(&launch->values[i], node.parameters[i], sizes[i] == '*' ? 8 : sizes[i] - '0');
  return 0;
}

void run(Launch launch, const std::map<const char*, Range>& declared) {
  const Node& node = launch.node;
  std::vector<void*> parameters;
  arguments.clear();
  for (uint64_t& value : launch.values) {
    const char* start = reinterpret_cast<const char*>(value);
    const bool is_pointer = node.function->kernel->sizes[parameters.size()] == '*';
    parameters.push_back(&value);
    // An empty tensor may have any address, so only an access shows that one is wrong.
    const Allocation* found = is_pointer ? allocation_at(start, 0) : nullptr;
    if (!found || (found->card != kHost && found->card != node.function->card)) continue;
    arguments.push_back(declared.count(start) ? declared.at(start) : found->range);
  }
  const std::string found = run_grid(node.function->kernel->entry, parameters.data(), node.grid, node.block, node.dynamic_shared);
  if (!found.empty()) failed(found);
  counts.bank_conflicts = bank_conflicts;
  microseconds += 2 + node.grid[0] / 64.0;
}

int enqueue(const Node& node, void* handle) {
  ON_STREAM(handle);
  Launch launch;
  if (prepare(node, &launch)) return kFailed;
  stream->waiting.push_back([launch, declared = tensors] { run(launch, declared); });
  return ++counts.launches, 0;
}
}  // namespace

extern "C" {
void shim_set_translator(const char* (*function)(const void*, int)) { translate = function; }
// An allocation holds many tensors, so the caller says how large the next launches' tensors really are.
void shim_forget_tensors() { tensors.clear(); }
void shim_declare_tensor(char* start, long size, int is_output) {
  int cuMemsetD8Async(char*, unsigned char, size_t, void*);
  if (!size) return;
  if (is_output && !tensors.count(start)) cuMemsetD8Async(start, 0xA5, size, nullptr);
  if (!tensors.count(start) || tensors[start].size < size || is_output) tensors[start] = {start, size, bool(is_output)};
}

int cuModuleLoadData(Module** module, const char* image) {
  WITH_CONTEXT;
  const char* path = translate(image, archs[current_card()]);
  void* library = path ? dlopen(path, RTLD_NOW) : nullptr;
  if (!library) return path ? failed(dlerror()) : kInvalid;
  return *module = new Module{library, current_card()}, ++counts.modules, 0;
}
int cuModuleUnload(Module* module) { return --counts.modules, 0; }
int cuModuleGetFunction(Function** function, Module* module, const char* name) {
  const void* kernel = dlsym(module->library, (std::string("shim_") + name).c_str());
  return kernel ? *function = new Function{static_cast<const Kernel*>(kernel), module->card}, 0 : failed(dlerror());
}
int cuFuncSetAttribute(Function* function, int attribute, int value) {
  if (attribute != kMostDynamicShared || value > shared_limit(archs[function->card])) return failed("too much shared memory");
  return function->most_dynamic_shared = value, 0;
}

int cuLaunchKernel(Function* function, unsigned x, unsigned y, unsigned z, unsigned tx, unsigned ty, unsigned tz,
                   unsigned shared, void* stream, void** parameters) {
  return enqueue({function, {x, y, z}, {tx, ty, tz}, shared, parameters}, stream);
}
int cuLaunchKernelEx(const unsigned* sizes, Function* function, void** parameters) {
  void* stream = *reinterpret_cast<void* const*>(sizes + 8);
  return cuLaunchKernel(function, sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5], sizes[6], stream, parameters);
}

// A node's handle is its number, from 1.
int cuGraphCreate(Graph** graph) { return *graph = new Graph, 0; }
int cuGraphAddKernelNode_v2(long* handle, Graph* graph, const long* earlier, size_t count, const Node* node) {
  WITH_CONTEXT;
  if (long(graph->size()) != (count ? *earlier : 0)) return failed("a node does not follow the one before it");
  graph->emplace_back();
  return *handle = graph->size(), prepare(*node, &graph->back());
}
int cuGraphInstantiateWithFlags(Graph** executable, const Graph* graph) {
  WITH_CONTEXT;
  return *executable = new Graph(*graph), ++counts.graphs_built, 0;
}
int cuGraphExecKernelNodeSetParams_v2(Graph* executable, long handle, const Node* node) {
  WITH_CONTEXT;
  return ++counts.nodes_changed, prepare(*node, &executable->at(handle - 1));
}
int cuGraphLaunch(const Graph* executable, void* handle) {
  ON_STREAM(handle);
  for (const Launch& launch : *executable) stream->waiting.push_back([launch] { run(launch, {}); });
  return ++counts.graph_launches, 0;
}
int cuGraphDestroy(Graph* graph) { return delete graph, 0; }
int cuGraphExecDestroy(Graph* executable) { return delete executable, 0; }
}
