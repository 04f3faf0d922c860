// Check a call's tensors against the model's ports, and make the call.
#include "internal.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "../tensors.h"

_Static_assert(sizeof(BridgePort) == sizeof(Port), "a program is given the library's own ports");

#define TYPE_TEXT 256

int bridge_input_count(const BridgeModel* model) { return model->interface->inputs; }

int bridge_output_count(const BridgeModel* model) { return model->interface->outputs; }

const BridgePort* bridge_input(const BridgeModel* model, int index) {
  const Interface* all = model->interface;
  return index < 0 || index >= all->inputs ? NULL : (const BridgePort*)&all->ports[index];
}

const BridgePort* bridge_output(const BridgeModel* model, int index) {
  const Interface* all = model->interface;
  return index < 0 || index >= all->outputs ? NULL : (const BridgePort*)&all->ports[all->inputs + index];
}

static uintptr_t bytes_in(const Port* port) {
  uintptr_t size = port->dtype.bits / 8;
  for (int axis = 0; axis < port->ndim; ++axis) size *= port->shape[axis];
  return size;
}

// As in "int64[1, 128]".
static const char* describe(DLDataType dtype, int ndim, const int64_t* shape, char* text) {
  const char* kinds[256] = {[kDLInt] = "int", [kDLUInt] = "uint", [kDLFloat] = "float", [kDLBool] = "bool"};
  const char* kind = kinds[dtype.code] && dtype.lanes == 1 ? kinds[dtype.code] : "other";
  int length = sprintf(text, "%s%d[", kind, dtype.bits);
  for (int axis = 0; shape && axis < ndim && length < TYPE_TEXT - 32; ++axis) {
    length += sprintf(text + length, "%s%" PRId64, axis ? ", " : "", shape[axis]);
  }
  return strcat(text, "]");
}

static bool has_type(const DLTensor* tensor, const Port* port) {
  if (memcmp(&tensor->dtype, &port->dtype, sizeof port->dtype) || tensor->ndim != port->ndim) return false;
  return !port->ndim || (tensor->shape && !memcmp(tensor->shape, port->shape, port->ndim * sizeof *port->shape));
}

static BridgeStatus take(const char* noun, const Port* port, const DLTensor* tensor, void** data) {
  char given[TYPE_TEXT], wanted[TYPE_TEXT];
  if (!has_type(tensor, port)) {
    return bridge_fail(BRIDGE_INPUT_ERROR, "The %s \"%s\" is %s, and the model was compiled for %s.", noun, port->name,
                       describe(tensor->dtype, tensor->ndim, tensor->shape, given),
                       describe(port->dtype, port->ndim, port->shape, wanted));
  }
  *data = (void*)((uintptr_t)tensor->data + tensor->byte_offset);
  const char* need = NULL;
  if ((uintptr_t)*data % (port->dtype.bits / 8)) need = "be aligned to the size of an element";
  if (!is_contiguous(tensor)) need = "be contiguous";
  if (!tensor->data && bytes_in(port)) need = "have memory, and its data is NULL";
  if (tensor->device.device_type != kDLCPU) need = "be on the device kDLCPU";
  return need ? bridge_fail(BRIDGE_INPUT_ERROR, "The %s \"%s\" must %s.", noun, port->name, need) : BRIDGE_OK;
}

static BridgeStatus take_all(const char* noun, const Port* ports, int size, const BridgeArgument* given, int count,
                             void** data) {
  bool is_given[size + 1];
  memset(is_given, 0, sizeof is_given);
  for (int i = 0; given && i < count; ++i) {
    const char* name = given[i].name;
    if (!name || !given[i].tensor) return bridge_fail(BRIDGE_INPUT_ERROR, "Each %s needs a name and a tensor.", noun);
    int at = 0;
    while (at < size && strcmp(ports[at].name, name)) ++at;
    if (at == size) {
      return bridge_fail(BRIDGE_INPUT_ERROR, "There is no %s named \"%s\". bridge_%s lists them.", noun, name, noun);
    }
    if (is_given[at]) return bridge_fail(BRIDGE_INPUT_ERROR, "The %s \"%s\" was given twice.", noun, name);
    is_given[at] = true;
    if (take(noun, &ports[at], given[i].tensor, &data[at])) return BRIDGE_INPUT_ERROR;
  }
  for (int at = 0; at < size; ++at) {
    if (!is_given[at]) return bridge_fail(BRIDGE_INPUT_ERROR, "The %s \"%s\" is missing.", noun, ports[at].name);
  }
  return BRIDGE_OK;
}

static BridgeStatus check_overlaps(const Interface* all, void* const* data) {
  for (int output = all->inputs; output < all->inputs + all->outputs; ++output) {
    const uintptr_t start = (uintptr_t)data[output], size = bytes_in(&all->ports[output]);
    for (int other = 0; size && other < output; ++other) {
      const uintptr_t other_start = (uintptr_t)data[other], other_size = bytes_in(&all->ports[other]);
      if (!other_size || start >= other_start + other_size || other_start >= start + size) continue;
      return bridge_fail(BRIDGE_INPUT_ERROR, "The output \"%s\" overlaps \"%s\". Give it memory of its own.",
                         all->ports[output].name, all->ports[other].name);
    }
  }
  return BRIDGE_OK;
}

BridgeStatus bridge_run(BridgeModel* model, const BridgeArgument* inputs, int input_count,
                        const BridgeArgument* outputs, int output_count) {
  if (!model) return bridge_fail(BRIDGE_INPUT_ERROR, "The model is NULL. Check what bridge_open returned.");
  const Interface* all = model->interface;
  void* data[all->inputs + all->outputs + 1];
  if (take_all("input", all->ports, all->inputs, inputs, input_count, data) ||
      take_all("output", all->ports + all->inputs, all->outputs, outputs, output_count, data + all->inputs) ||
      check_overlaps(all, data)) {
    return BRIDGE_INPUT_ERROR;
  }
  RunStatus status;
  while ((status = model->run(model->instance, model->threads, data)) == RUN_FILE_CHANGED) {
    struct stat now;  // It may only have been touched.
    if (fstat(model->archive.file, &now) || !bridge_is_unchanged(&model->archive)) {
      return bridge_fail(BRIDGE_ARTIFACT_ERROR,
                         "The model's file has been written over since it was opened. Open it "
                         "again. To replace a file that is in use, write another and rename it.");
    }
    bridge_watch_file(model, &now);
  }
  if (status == RUN_DONE) return BRIDGE_OK;
  const BridgeStatus kind = status == RUN_BAD_VALUE   ? BRIDGE_INPUT_ERROR
                            : status == RUN_NO_MEMORY ? BRIDGE_MEMORY_ERROR
                                                      : BRIDGE_ARTIFACT_ERROR;
  return bridge_fail(kind, "%s.", model->error());
}
