"""Build a function once with open axes, and hold it to its static build at each of several sizes."""

import ctypes
import mmap

import numpy as np
from tvm import relax

from bridge import pipeline
from bridge.relay_ops import sizes
from bridge.relay_ops.ir.attributes import AXES
from bridge.relay_ops.ir.graph import Graph
from bridge.relay_ops.ir.rewriting import Builder, empty_module
from tests.harness import build_for, loaded, random_codes, reference

_LIBC = ctypes.CDLL(None)


def open_module(function, *types):
    """`function` takes an `emit` and the parameters. Each type is a shape and a dtype."""
    parameters = [relax.Var(f"x{i}", relax.TensorType(*kind)) for i, kind in enumerate(types)]
    mod = empty_module(parameters, returns_tuple=False)
    AXES.set(mod, dict.fromkeys(sorted(sizes.axes_in(*(n for shape, _ in types for n in shape))), 8))
    builder = Builder(Graph(mod))
    return builder.finish([builder.emit(function(lambda value: builder.emit(value).expr, *parameters))])


def guarded(array, at_end):
    """A copy that touches an unreadable page at one of its ends."""
    page = mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), "uint8")
    for start in (0, page + room):
        assert _LIBC.mprotect(ctypes.c_void_p(memory.ctypes.data + start), page, 0) == 0
    start = page + (room - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def random_inputs(rng, mod, values):
    shapes = [
        (tuple(sizes.substitute(n, values) for n in node.shape), node.dtype) for node in Graph(mod).parameters
    ]
    return [
        rng.standard_normal(shape).astype(dtype) if "float" in dtype else random_codes(rng, shape, dtype)
        for shape, dtype in shapes
    ]


def by_reference(mod, values, inputs):
    return reference(pipeline.fix_sizes(mod, values), *inputs)


def check_sizes(isa, mod, cases, expected=by_reference, *, atol=0, ours=True):
    """`cases` are the sizes of the axes, in the order of their names."""
    built, rng = build_for(isa, mod), np.random.default_rng(0)
    if ours and isa != "portable":
        assert not any("TVM" in launch.kernel for launch in built.lowered.launches), built.lowered.launches
    model = loaded(built)
    for case in cases:
        values = dict(zip(AXES.get(mod), np.atleast_1d(case).tolist(), strict=True))
        inputs = random_inputs(rng, mod, values)
        wanted = expected(mod, values, inputs)
        for at_end in (False, True):
            found = model(*(guarded(array, at_end) for array in inputs))
            np.testing.assert_allclose(found, wanted, rtol=0, atol=atol, err_msg=str(values), strict=True)
    return built
