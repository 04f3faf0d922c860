// What both the C API and a TVM host require of a caller's tensors.
#ifndef BRIDGE_TENSORS_H_
#define BRIDGE_TENSORS_H_

#include <dlpack/dlpack.h>
#include <stdbool.h>

static inline bool is_contiguous(const DLTensor* tensor) {
  int64_t size = 1;
  bool is_in_order = true;
  for (int axis = tensor->ndim; tensor->strides && axis--; size *= tensor->shape[axis]) {
    is_in_order &= tensor->shape[axis] == 1 || tensor->strides[axis] == size;
  }
  return is_in_order || !size;
}

#endif
