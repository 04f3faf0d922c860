// Find the sizes of a call's open axes, check them, and compute what depends on them.
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "library.h"

bool evaluate(Program program, int axes, int64_t* values) {
  bool overflows = false;
  int64_t* next = values + axes;
  for (const Step* step = program.steps; step < program.steps + program.count; ++step, ++next) {
    const int64_t a = step->kind == NUMBER ? step->a : values[step->a], b = step->kind == NUMBER ? 0 : values[step->b];
    *next = step->kind == LARGER && b > a ? b : a;
    if (step->kind == SUM) overflows |= __builtin_add_overflow(a, b, next);
    if (step->kind == PRODUCT) overflows |= __builtin_mul_overflow(a, b, next);
    if (step->kind == QUOTIENT) *next = b > 0 ? a / b - (a % b < 0) : 0;
  }
  return !overflows;
}

int extents_before(const Phase* phase, int port) {
  int count = 0;
  while (port--) count += phase->ports[port].ndim;
  return count;
}

size_t bytes_of(const Phase* phase, int port, const int64_t** extents) {
  const Port* described = &phase->ports[port];
  size_t size = described->dtype.bits / 8;
  for (int axis = 0; axis < described->ndim; ++axis) size *= *extents ? *(*extents)++ : described->shape[axis];
  return size;
}

static bool is_read(const Phase* phase, int port) {
  return port < bridge_library_interface.inputs || (port >= public_ports() && port < public_ports() + phase->reads);
}

static RunStatus read_inputs(const Phase* phase, const int64_t* extents, int64_t* axes) {
  struct {
    const Port* port;
    int axis;
  } first[phase->axes.count + 1];
  memset(first, 0, sizeof first);
  memset(axes, 0, phase->axes.count * sizeof *axes);
  for (int number = 0, at = 0; number < port_count(phase); at += phase->ports[number++].ndim) {
    const Port* port = &phase->ports[number];
    const bool is_state = number >= public_ports();
    for (int axis = 0; axis < port->ndim && is_read(phase, number); ++axis) {
      const Extent* wanted = &phase->axes.extents[at + axis];
      const int64_t size = extents ? extents[at + axis] : port->shape[axis], open = ~wanted->value;
      if (is_state && size == UNSTATED) continue;
      if (open < 0 ? size != wanted->value : size < 0) {
        return fail("IndexError", "Axis %d of %s '%s' cannot have the size %" PRId64, axis,
                    is_state ? "the state" : "input", port->name, size);
      }
      if (open < 0) continue;
      if (!first[open].port) first[open].port = port, first[open].axis = axis, axes[open] = size;
      if (axes[open] == size) continue;
      return fail("IndexError", "'%s' is %" PRId64 " on axis %d of input '%s', and %" PRId64 " on axis %d of %s '%s'. %s",
                  wanted->text, axes[open], first[open].axis, first[open].port->name, size, axis,
                  is_state ? "the state" : "input", port->name,
                  is_state ? "Keep that size until the session is reset" : "Axes of one name must have one size");
    }
  }
  return RUN_DONE;
}

static RunStatus refuse(const Phase* phase, const Condition* condition, const int64_t* values) {
  char given[512] = "";
  for (const int32_t* axis = condition->axes; *axis; ++axis) {
    const size_t used = strlen(given);
    snprintf(given + used, sizeof given - used, "%s'%s' is %" PRId64, used ? " and " : "", phase->axes.names[~*axis],
             values[~*axis]);
  }
  return fail("IndexError", "On this call %s, but %s. Give inputs of sizes that meet that%s", given, condition->text,
              phase->reads ? ", or reset the session" : "");
}

static RunStatus check(const Phase* phase, const int64_t* extents, int64_t* values) {
  if (read_inputs(phase, extents, values)) return RUN_BAD_VALUE;
  if (!evaluate(phase->axes.program, phase->axes.count, values)) {
    return fail("IndexError", "The inputs are too large. Give smaller ones");
  }
  for (const Condition* each = phase->axes.conditions; each->text; ++each) {
    if (value_of(each->violation, values)) return refuse(phase, each, values);
  }
  return RUN_DONE;
}

RunStatus find_axes(const Phase* phase, const int64_t* extents, int64_t* axes) {
  if (!phase->axes.count) return RUN_DONE;
  int64_t values[phase->axes.count + phase->axes.program.count];
  const RunStatus status = check(phase, extents, values);
  memcpy(axes, values, phase->axes.count * sizeof *axes);
  return status;
}

RunStatus find_extents(const Phase* phase, int64_t* extents) {
  int64_t values[phase->axes.count + phase->axes.program.count + 1];
  if (check(phase, extents, values)) return RUN_BAD_VALUE;
  for (int at = extents_before(phase, port_count(phase)); at--;) {
    extents[at] = value_of(phase->axes.extents[at].value, values);
  }
  return RUN_DONE;
}

RunStatus bridge_library_shapes(int64_t* extents) {
  return bridge_library_keeps_state ? refuse_state() : find_extents(phases, extents);
}

const char* bridge_library_axis(int port, int axis) {
  return phases->axes.extents[extents_before(phases, port) + axis].text;
}
