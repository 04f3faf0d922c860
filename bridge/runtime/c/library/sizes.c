// Find the sizes of a call's open axes, check them, and compute what depends on them.
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "library.h"

bool evaluate(Program program, int64_t* values) {
  bool overflows = false;
  int64_t* next = values + open_axes.count;
  for (const Step* step = program.steps; step < program.steps + program.count; ++step, ++next) {
    const int64_t a = step->kind == NUMBER ? step->a : values[step->a], b = values[step->b];
    *next = step->kind == LARGER && b > a ? b : a;
    if (step->kind == SUM) overflows |= __builtin_add_overflow(a, b, next);
    if (step->kind == PRODUCT) overflows |= __builtin_mul_overflow(a, b, next);
    if (step->kind == QUOTIENT) *next = b > 0 ? a / b - (a % b < 0) : 0;
  }
  return !overflows;
}

static int extents_before(int port) {
  int count = 0;
  while (port--) count += bridge_library_interface.ports[port].ndim;
  return count;
}

static RunStatus read_inputs(const int64_t* extents, int64_t* axes) {
  const Interface* all = &bridge_library_interface;
  struct {
    const Port* port;
    int axis;
  } first[open_axes.count];
  memset(first, 0, sizeof first);
  const Extent* wanted = open_axes.extents;
  for (const Port* port = all->ports; port < all->ports + all->inputs; ++port) {
    for (int axis = 0; axis < port->ndim; ++axis, ++wanted) {
      const int64_t size = extents ? *extents++ : port->shape[axis], open = ~wanted->value;
      if (open < 0 ? size != wanted->value : size < 0) {
        return fail("IndexError", "Axis %d of input '%s' cannot have the size %" PRId64, axis, port->name, size);
      }
      if (open < 0) continue;
      if (!first[open].port) first[open].port = port, first[open].axis = axis, axes[open] = size;
      if (axes[open] == size) continue;
      return fail("IndexError",
                  "'%s' is %" PRId64 " on axis %d of input '%s', and %" PRId64 " on axis %d of input '%s'. "
                  "Axes of one name must have one size",
                  wanted->text, axes[open], first[open].axis, first[open].port->name, size, axis, port->name);
    }
  }
  return RUN_DONE;
}

static RunStatus refuse(const Condition* condition, const int64_t* values) {
  char given[512] = "";
  for (const int32_t* axis = condition->axes; *axis; ++axis) {
    const size_t used = strlen(given);
    snprintf(given + used, sizeof given - used, "%s'%s' is %" PRId64, used ? " and " : "", open_axes.names[~*axis],
             values[~*axis]);
  }
  return fail("IndexError", "On this call %s, but %s. Give inputs of sizes that meet that", given, condition->text);
}

static RunStatus check(const int64_t* extents, int64_t* values) {
  if (read_inputs(extents, values)) return RUN_BAD_VALUE;
  if (!evaluate(open_axes.program, values)) return fail("IndexError", "The inputs are too large. Give smaller ones");
  for (const Condition* each = open_axes.conditions; each->text; ++each) {
    if (value_of(each->violation, values)) return refuse(each, values);
  }
  return RUN_DONE;
}

RunStatus find_axes(const int64_t* extents, int64_t* axes) {
  if (!open_axes.count) return RUN_DONE;
  int64_t values[open_axes.count + open_axes.program.count];
  const RunStatus status = check(extents, values);
  memcpy(axes, values, open_axes.count * sizeof *axes);
  return status;
}

RunStatus bridge_library_shapes(int64_t* extents) {
  const Interface* all = &bridge_library_interface;
  int64_t values[open_axes.count + open_axes.program.count + 1];
  if (open_axes.count && check(extents, values)) return RUN_BAD_VALUE;
  int at = extents_before(all->inputs);
  for (const Port* port = all->ports + all->inputs; port < all->ports + all->inputs + all->outputs; ++port) {
    for (int axis = 0; axis < port->ndim; ++axis, ++at) {
      extents[at] = open_axes.count ? value_of(open_axes.extents[at].value, values) : port->shape[axis];
    }
  }
  return RUN_DONE;
}

const char* bridge_library_axis(int port, int axis) {
  return open_axes.count ? open_axes.extents[extents_before(port) + axis].text : NULL;
}
