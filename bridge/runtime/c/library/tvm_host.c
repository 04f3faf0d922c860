// The functions that the library's Relax VM executable calls, for hosts that load model.so with TVM: C++
// programs and RPC servers.
#include <dlfcn.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "../tensors.h"
#include "library.h"

// These stay NULL where there is no TVM, and then nothing here is called.
#pragma weak TVMFFIErrorSetRaisedFromCStr
#pragma weak TVMFFIFunctionCall
#pragma weak TVMFFIFunctionGetGlobal
#pragma weak TVMFFIObjectDecRef

static Instance* instance;
static char problem[1024] = "model.so has no weights at its end. It must not be stripped: extract it again";
static atomic_int calls;
static atomic_bool is_unloading;

// The file may be gone by the first call. Our own loaders copy out the code alone, which leaves nothing to do here.
__attribute__((constructor)) static void map_own_weights(void) {
  Dl_info self;
  Footer footer;
  const int file = dladdr(&instance, &self) ? open(self.dli_fname, O_RDONLY | O_CLOEXEC) : -1;
  if (file < 0) return;
  const off_t end = lseek(file, -(off_t)sizeof footer, SEEK_END);
  if (read(file, &footer, sizeof footer) == sizeof footer && !memcmp(footer.magic, FOOTER_MAGIC, sizeof footer.magic)) {
    const int build = bridge_library_choose();
    const int64_t weights_size = end - footer.weights_offset;
    if (build >= 0) instance = bridge_library_open(build, file, footer.weights_offset, weights_size, NULL, 0);
    if (!instance) strncpy(problem, bridge_library_error(), sizeof problem - 1);
  }
  close(file);
}

// This also runs at exit, when other threads may still be calling.
__attribute__((destructor)) static void release_weights(void) {
  is_unloading = true;
  if (instance && !calls) bridge_library_close(instance);
}

static int raise_error(const char* kind, const char* message) {
  TVMFFIErrorSetRaisedFromCStr(kind, message);
  return -1;
}

static DLTensor* tensor_in(void* object) { return (DLTensor*)((TVMFFIObject*)object + 1); }

static const DLTensor* tensor_of(TVMFFIAny value) {
  return value.type_index == kTVMFFIDLTensorPtr ? value.v_ptr : tensor_in(value.v_obj);
}

static int call_global(const char* name, TVMFFIAny* arguments, int count, TVMFFIAny* result) {
  TVMFFIObjectHandle function = NULL;
  if (TVMFFIFunctionGetGlobal(&(TVMFFIByteArray){name, strlen(name)}, &function)) return -1;
  if (!function) return raise_error("AttributeError", name);
  const int status = TVMFFIFunctionCall(function, arguments, count, result);
  TVMFFIObjectDecRef(function);
  return status;
}

static int new_tensor(int ndim, const int64_t* extents, DLDataType dtype, DLDevice device, TVMFFIAny* tensor) {
  TVMFFIAny sizes[ndim + 1], shape = {0};
  for (int axis = 0; axis < ndim; ++axis) sizes[axis] = (TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = extents[axis]};
  if (call_global("ffi.Shape", sizes, ndim, &shape)) return -1;
  TVMFFIAny described[] = {
      shape, {.type_index = kTVMFFIDataType, .v_dtype = dtype}, {.type_index = kTVMFFIDevice, .v_device = device}, {0}};
  const int status = call_global("runtime.TVMTensorAllocWithScope", described, 4, tensor);
  TVMFFIObjectDecRef(shape.v_obj);
  return status;
}

// With no extents, the last argument is the arena.
static int run(const TVMFFIAny* arguments, int count, const int64_t* extents) {
  const DLTensor* last = tensor_of(arguments[count - 1]);
  void* ports[count];
  for (int i = 0; i < count; ++i) {
    const DLTensor* tensor = tensor_of(arguments[i]);
    if ((int)tensor->device.device_type != bridge_library_interface.device_type ||
        tensor->device.device_id != last->device.device_id || !is_contiguous(tensor)) {
      return raise_error("ValueError", "Each input must be contiguous, and on the device that the model is for");
    }
    ports[i] = (char*)tensor->data + tensor->byte_offset;
  }
  const Call call = {last->device, instance->weights, extents ? NULL : ports[count - 1], ports, .extents = extents};
  if (run_for_tvm(instance, call) == RUN_DONE) return 0;
  // An error with no kind came from TVM, which has it already.
  return error_kind ? raise_error(error_kind, bridge_library_error()) : -1;
}

static int run_shaped(const TVMFFIAny* inputs, TVMFFIAny* result) {
  const Interface* all = &bridge_library_interface;
  int ranks = 1, count = all->inputs;
  for (int i = 0; i < all->inputs + all->outputs; ++i) ranks += all->ports[i].ndim;
  int64_t extents[ranks], *next = extents;
  TVMFFIAny tensors[all->inputs + all->outputs];
  for (int i = 0; i < all->inputs; next += all->ports[i++].ndim) {
    memcpy(next, tensor_of(tensors[i] = inputs[i])->shape, all->ports[i].ndim * sizeof *next);
  }
  if (bridge_library_shapes(extents)) return raise_error(error_kind, bridge_library_error());
  const DLDevice device = {all->device_type, all->inputs ? tensor_of(*inputs)->device.device_id : 0};
  int status = 0;
  for (const Port* port = all->ports + count; !status && count < all->inputs + all->outputs; next += port++->ndim) {
    tensors[count] = (TVMFFIAny){0};
    status = new_tensor(port->ndim, next, port->dtype, device, &tensors[count]);
    count += !status;
  }
  if (!status) status = run(tensors, count, extents);
  if (!status) status = call_global("ffi.Array", tensors + all->inputs, all->outputs, result);
  while (count > all->inputs) TVMFFIObjectDecRef(tensors[--count].v_obj);
  return status;
}

static int answer_call(const TVMFFIAny* arguments, int count, TVMFFIAny* outputs) {
  ++calls;
  const int status = is_unloading ? raise_error("RuntimeError", "The process is ending")
                     : !instance  ? raise_error("RuntimeError", problem)
                     : outputs    ? run_shaped(arguments, outputs)
                                  : run(arguments, count, NULL);
  --calls;
  return status;
}

#pragma GCC visibility push(default)
// Takes the inputs, whose types the executable has checked, then the outputs, then the arena.
int __tvm_ffi_bridge_run(void* unused, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) {
  return answer_call(arguments, count, NULL);
}

// For a model with open axes. Takes the inputs, and gives the outputs.
int __tvm_ffi_bridge_run_shaped(void* unused, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) {
  return answer_call(arguments, count, result);
}
#pragma GCC visibility pop
