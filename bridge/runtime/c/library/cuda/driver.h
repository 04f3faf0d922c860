// The part of NVIDIA's driver that a library calls. A test holds each declaration to the toolkit's cuda.h.
#ifndef BRIDGE_DRIVER_H_
#define BRIDGE_DRIVER_H_

#include <stddef.h>

#ifndef CUDA_VERSION
typedef int CUresult, CUdevice, CUdevice_attribute, CUfunction_attribute, CUpointer_attribute, CUstreamCaptureStatus;
typedef unsigned long long CUdeviceptr;
typedef void *CUcontext, *CUmodule, *CUfunction, *CUstream, *CUevent, *CUgraph, *CUgraphExec, *CUgraphNode;
typedef struct KernelNode CUDA_KERNEL_NODE_PARAMS;
#endif

typedef struct KernelNode {
  CUfunction func;
  unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes;
  void **kernelParams, **extra, *kern, *ctx;
} KernelNode;

#define DRIVER_CONSTANTS(X)                              \
  X(CUDA_ERROR_OUT_OF_MEMORY, 2)                         \
  X(CUDA_ERROR_NOT_INITIALIZED, 3)                       \
  X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)    \
  X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)    \
  X(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)  \
  X(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)                 \
  X(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)              \
  X(CU_MEMORYTYPE_DEVICE, 2)                             \
  X(CU_MEMHOSTALLOC_DEVICEMAP, 2)                        \
  X(CU_EVENT_DISABLE_TIMING, 2)

#define DRIVER_FUNCTIONS(X)                                                                                        \
  X(cuInit, unsigned)                                                                                              \
  X(cuDriverGetVersion, int*)                                                                                      \
  X(cuGetErrorString, CUresult, const char**)                                                                      \
  X(cuDeviceGetCount, int*)                                                                                        \
  X(cuDeviceGet, CUdevice*, int)                                                                                   \
  X(cuDeviceGetAttribute, int*, CUdevice_attribute, CUdevice)                                                      \
  X(cuDevicePrimaryCtxRetain, CUcontext*, CUdevice)                                                                \
  X(cuCtxGetDevice, CUdevice*)                                                                                     \
  X(cuCtxPushCurrent_v2, CUcontext)                                                                                \
  X(cuCtxPopCurrent_v2, CUcontext*)                                                                                \
  X(cuModuleLoadData, CUmodule*, const void*)                                                                      \
  X(cuModuleGetFunction, CUfunction*, CUmodule, const char*)                                                       \
  X(cuModuleUnload, CUmodule)                                                                                      \
  X(cuFuncSetAttribute, CUfunction, CUfunction_attribute, int)                                                     \
  X(cuMemAlloc_v2, CUdeviceptr*, size_t)                                                                           \
  X(cuMemFree_v2, CUdeviceptr)                                                                                     \
  X(cuMemHostAlloc, void**, size_t, unsigned)                                                                      \
  X(cuMemFreeHost, void*)                                                                                          \
  X(cuMemcpyAsync, CUdeviceptr, CUdeviceptr, size_t, CUstream)                                                     \
  X(cuMemsetD8Async, CUdeviceptr, unsigned char, size_t, CUstream)                                                 \
  X(cuPointerGetAttributes, unsigned, CUpointer_attribute*, void**, CUdeviceptr)                                   \
  X(cuStreamSynchronize, CUstream)                                                                                 \
  X(cuStreamWaitEvent, CUstream, CUevent, unsigned)                                                                \
  X(cuStreamIsCapturing, CUstream, CUstreamCaptureStatus*)                                                         \
  X(cuEventCreate, CUevent*, unsigned)                                                                             \
  X(cuEventRecord, CUevent, CUstream)                                                                              \
  X(cuEventQuery, CUevent)                                                                                         \
  X(cuEventSynchronize, CUevent)                                                                                   \
  X(cuEventElapsedTime_v2, float*, CUevent, CUevent)                                                               \
  X(cuEventDestroy_v2, CUevent)                                                                                    \
  X(cuLaunchKernel, CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream,    \
    void**, void**)                                                                                                \
  X(cuGraphCreate, CUgraph*, unsigned)                                                                             \
  X(cuGraphAddKernelNode_v2, CUgraphNode*, CUgraph, const CUgraphNode*, size_t, const CUDA_KERNEL_NODE_PARAMS*)    \
  X(cuGraphInstantiateWithFlags, CUgraphExec*, CUgraph, unsigned long long)                                        \
  X(cuGraphExecKernelNodeSetParams_v2, CUgraphExec, CUgraphNode, const CUDA_KERNEL_NODE_PARAMS*)                   \
  X(cuGraphLaunch, CUgraphExec, CUstream)                                                                          \
  X(cuGraphExecDestroy, CUgraphExec)                                                                               \
  X(cuGraphDestroy, CUgraph)

#ifndef CUDA_VERSION
#define CONSTANT(name, value) name = value,
enum { DRIVER_CONSTANTS(CONSTANT) };
#define POINTER(name, ...) CUresult (*name)(__VA_ARGS__);
extern struct Driver {
  DRIVER_FUNCTIONS(POINTER)
} driver;
#endif

#endif
