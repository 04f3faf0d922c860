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

const char* bridge_axis(const BridgeModel* model, const BridgePort* port, int axis) {
  if (!model->axis || !port || axis < 0 || axis >= port->ndim) return NULL;
  return model->axis((const Port*)port - model->interface->ports, axis);
}

static int extents_before(const Interface* all, int port) {
  int count = 0;
  while (port--) count += all->ports[port].ndim;
  return count;
}

static uintptr_t bytes_in(const DLTensor* tensor) {
  uintptr_t size = tensor->dtype.bits / 8;
  for (int axis = 0; axis < tensor->ndim; ++axis) size *= tensor->shape[axis];
  return size;
}

// As in "int64[1, 128]".
static const char* describe(DLDataType dtype, int ndim, const int64_t* shape, char* text) {
  const char* kinds[256] = {
      [kDLInt] = "int", [kDLUInt] = "uint", [kDLFloat] = "float", [kDLBfloat] = "bfloat", [kDLBool] = "bool"};
  const char* kind = kinds[dtype.code] && dtype.lanes == 1 ? kinds[dtype.code] : "other";
  int length = sprintf(text, "%s%d[", kind, dtype.bits);
  for (int axis = 0; shape && axis < ndim && length < TYPE_TEXT - 32; ++axis) {
    length += sprintf(text + length, "%s%" PRId64, axis ? ", " : "", shape[axis]);
  }
  return strcat(text, "]");
}

// Puts the arguments in the order of their ports.
static BridgeStatus match(const char* noun, const Port* ports, int size, const BridgeArgument* given, int count,
                          const DLTensor** tensors) {
  memset(tensors, 0, size * sizeof *tensors);
  for (int i = 0; given && i < count; ++i) {
    const char* name = given[i].name;
    if (!name || !given[i].tensor) return bridge_fail(BRIDGE_INPUT_ERROR, "Each %s needs a name and a tensor.", noun);
    int at = 0;
    while (at < size && strcmp(ports[at].name, name)) ++at;
    if (at == size) {
      return bridge_fail(BRIDGE_INPUT_ERROR, "There is no %s named \"%s\". bridge_%s lists them.", noun, name, noun);
    }
    if (tensors[at]) return bridge_fail(BRIDGE_INPUT_ERROR, "The %s \"%s\" was given twice.", noun, name);
    tensors[at] = given[i].tensor;
  }
  for (int at = 0; at < size; ++at) {
    if (!tensors[at]) return bridge_fail(BRIDGE_INPUT_ERROR, "The %s \"%s\" is missing.", noun, ports[at].name);
  }
  return BRIDGE_OK;
}

static BridgeStatus check_type(const char* noun, const Port* port, const int64_t* shape, const DLTensor* tensor) {
  if (!memcmp(&tensor->dtype, &port->dtype, sizeof port->dtype) && tensor->ndim == port->ndim &&
      (!port->ndim || (tensor->shape && !memcmp(tensor->shape, shape, port->ndim * sizeof *shape)))) {
    return BRIDGE_OK;
  }
  char given[TYPE_TEXT], wanted[TYPE_TEXT];
  const bool is_own = !port->ndim || !memcmp(shape, port->shape, port->ndim * sizeof *shape);
  return bridge_fail(BRIDGE_INPUT_ERROR, "The %s \"%s\" is %s, and %s %s.", noun, port->name,
                     describe(tensor->dtype, tensor->ndim, tensor->shape, given),
                     is_own ? "the model was compiled for" : "this call needs",
                     describe(port->dtype, port->ndim, shape, wanted));
}

// Checks the inputs' names and types, and writes the shapes of all the ports, end to end.
static BridgeStatus find_extents(const BridgeModel* model, Session* state, const BridgeArgument* inputs,
                                 int input_count, const DLTensor** tensors, int64_t* extents) {
  const Interface* all = model->interface;
  if (match("input", all->ports, all->inputs, inputs, input_count, tensors)) return BRIDGE_INPUT_ERROR;
  int64_t* shape = extents;
  for (int at = 0; at < all->inputs + all->outputs; shape += all->ports[at++].ndim) {
    const Port* port = &all->ports[at];
    const bool has_sizes = at < all->inputs && tensors[at]->shape && tensors[at]->ndim == port->ndim;
    for (int axis = 0; axis < port->ndim; ++axis) {
      const bool is_open = has_sizes && model->axis && model->axis(at, axis) && tensors[at]->shape[axis] >= 0;
      shape[axis] = is_open ? tensors[at]->shape[axis] : port->shape[axis];
    }
    if (at < all->inputs && check_type("input", port, shape, tensors[at])) return BRIDGE_INPUT_ERROR;
  }
  const bool is_refused = state ? model->session_shapes(state, extents) : model->shapes && model->shapes(extents);
  return is_refused ? bridge_fail(BRIDGE_INPUT_ERROR, "%s.", model->error()) : BRIDGE_OK;
}

static BridgeStatus take(const Interface* all, const char* noun, const Port* port, const DLTensor* tensor,
                         void** data) {
  *data = (void*)((uintptr_t)tensor->data + tensor->byte_offset);
  const char* need = NULL;
  if ((uintptr_t)*data % (port->dtype.bits / 8)) need = "be aligned to the size of an element";
  if (!is_contiguous(tensor)) need = "be contiguous";
  if (!tensor->data && bytes_in(tensor)) need = "have memory, and its data is NULL";
  if (tensor->device.device_type != kDLCPU && (int)tensor->device.device_type != all->device_type) {
    need = all->device_type == kDLCPU ? "be on the device kDLCPU" : "be on the device kDLCUDA or kDLCPU";
  }
  return need ? bridge_fail(BRIDGE_INPUT_ERROR, "The %s \"%s\" must %s.", noun, port->name, need) : BRIDGE_OK;
}

static BridgeStatus check_overlaps(const Interface* all, const DLTensor* const* tensors, void* const* data) {
  for (int output = all->inputs; output < all->inputs + all->outputs; ++output) {
    const uintptr_t start = (uintptr_t)data[output], size = bytes_in(tensors[output]);
    for (int other = 0; size && other < output; ++other) {
      const uintptr_t other_start = (uintptr_t)data[other], other_size = bytes_in(tensors[other]);
      if (!other_size || start >= other_start + other_size || other_start >= start + size) continue;
      return bridge_fail(BRIDGE_INPUT_ERROR, "The output \"%s\" overlaps \"%s\". Give it memory of its own.",
                         all->ports[output].name, all->ports[other].name);
    }
  }
  return BRIDGE_OK;
}

static BridgeStatus no_model(void) {
  return bridge_fail(BRIDGE_INPUT_ERROR, "The model is NULL. Check what bridge_open returned.");
}

BridgeStatus bridge_output_shape(const BridgeModel* model, const BridgeArgument* inputs, int input_count, int index,
                                 int64_t* shape) {
  return model ? bridge_shape_in(model, NULL, inputs, input_count, index, shape) : no_model();
}

BridgeStatus bridge_shape_in(const BridgeModel* model, Session* state, const BridgeArgument* inputs, int input_count,
                             int index, int64_t* shape) {
  const Interface* all = model->interface;
  const BridgePort* port = bridge_output(model, index);
  if (!port || (port->ndim && !shape)) {
    return bridge_fail(BRIDGE_INPUT_ERROR, "bridge_output_shape needs an index below %d, and a place for the shape.",
                       all->outputs);
  }
  const DLTensor* tensors[all->inputs + 1];
  int64_t extents[extents_before(all, all->inputs + all->outputs) + 1];
  if (find_extents(model, state, inputs, input_count, tensors, extents)) return BRIDGE_INPUT_ERROR;
  const int64_t* found = extents + extents_before(all, all->inputs + index);
  for (int axis = 0; axis < port->ndim; ++axis) shape[axis] = found[axis];
  return BRIDGE_OK;
}

BridgeStatus bridge_run(BridgeModel* model, const BridgeArgument* inputs, int input_count,
                        const BridgeArgument* outputs, int output_count) {
  return model ? bridge_run_in(model, NULL, inputs, input_count, outputs, output_count) : no_model();
}

static RunStatus run(BridgeModel* model, Session* state, void* const* data, const int64_t* extents) {
  if (state) return model->session_run(state, model->threads, data, extents);
  return model->run_shaped ? model->run_shaped(model->instance, model->threads, data, extents)
                           : model->run(model->instance, model->threads, data);
}

BridgeStatus bridge_run_in(BridgeModel* model, Session* state, const BridgeArgument* inputs, int input_count,
                           const BridgeArgument* outputs, int output_count) {
  const Interface* all = model->interface;
  const int count = all->inputs + all->outputs;
  const DLTensor* tensors[count + 1];
  void* data[count + 1];
  int64_t extents[extents_before(all, count) + 1];
  if (find_extents(model, state, inputs, input_count, tensors, extents) ||
      match("output", all->ports + all->inputs, all->outputs, outputs, output_count, tensors + all->inputs)) {
    return BRIDGE_INPUT_ERROR;
  }
  const int64_t* shape = extents;
  for (int at = 0; at < count; shape += all->ports[at++].ndim) {
    const char* noun = at < all->inputs ? "input" : "output";
    if (at >= all->inputs && check_type(noun, &all->ports[at], shape, tensors[at])) return BRIDGE_INPUT_ERROR;
    if (take(all, noun, &all->ports[at], tensors[at], &data[at])) return BRIDGE_INPUT_ERROR;
  }
  if (check_overlaps(all, tensors, data)) return BRIDGE_INPUT_ERROR;
  RunStatus status;
  while ((status = run(model, state, data, extents)) == RUN_FILE_CHANGED) {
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
                            : status == RUN_NO_CARD   ? BRIDGE_TARGET_ERROR
                                                      : BRIDGE_ARTIFACT_ERROR;
  return bridge_fail(kind, "%s.", model->error());
}
