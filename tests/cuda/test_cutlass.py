"""The kernels and the shim could share a misreading of the PTX manual. So both are held to CUTLASS's headers."""

import ast
import ctypes
import importlib.metadata
import re

import numpy as np
import pytest
from tvm import tirx

from bridge.targets.cuda.device import ptx
from bridge.targets.cuda.product.tiling import Tiling
from tests.cuda.harness import build, source_of
from tests.harness import module, random_codes
from tests.kernels.test_dense import layer

ANY = tirx.const(0, "int32")


def header(path):
    package = importlib.metadata.distribution("nvidia-cutlass")
    return package.locate_file(f"cutlass_library/source/include/{path}").read_text()


def after(text, start):
    return text[text.index(start) :]


def layout(text, name):
    """A CuTe layout as an array: for each thread and each of its values, a position."""
    found = re.search(rf"using {name}\s*= Layout(<.*?);", text, re.DOTALL)[1]
    shape, stride = ast.literal_eval(re.sub("Shape|Stride|_", "", found).replace("<", "(").replace(">", ",)"))

    def positions(shape, stride):
        if isinstance(shape, int):
            return np.arange(shape) * stride
        return sum(np.ix_(*map(positions, shape, stride))).ravel("F")

    return np.add.outer(*map(positions, shape, stride))


def instruction(source):
    """The words of the first one's opcode, but for a hint to the cache; and how many registers each operand has."""
    text = "".join(re.findall('"([^"]*)"', re.search(r'asm volatile ?\((.*?;(\\n)?")', source, re.DOTALL)[1]))
    opcode, operands = re.match(r"([^ ;]+)(.*)", text).groups()
    groups = re.findall(r"\{.*?\}|\[.*?\]", operands)
    return sorted(opcode.replace(".L2::128B", "").split(".")), [(each[0], each.count("%")) for each in groups]


def helper(call):
    return call.args[-1].value


def on_a_warp(shim, call, body, words):
    """The 4 words that each lane leaves in `out`, where `body` calls the helper as F and reads `words` from `in`."""
    source = f"""{helper(call)}
        extern "C" __global__ void probe(int* in, int* results) {{
          __shared__ int shared[128];
          int lane = threadIdx.x, *out = results + 4 * lane;
          {body.replace("F(", f"{call.args[0].value}(")}
        }}"""

    def launch(shim):
        driver, (loaded, kernel, *buffers) = shim.driver, (ctypes.c_void_p() for _ in range(4))
        driver.cudaSetDevice(0)
        driver.cuModuleLoadData(ctypes.byref(loaded), b"source:" + source.encode())
        driver.cuModuleGetFunction(ctypes.byref(kernel), loaded, b"probe")
        for buffer in buffers:
            driver.cuMemHostAlloc(ctypes.byref(buffer), ctypes.c_long(4096))
        ctypes.memmove(buffers[0], words.tobytes(), words.nbytes)
        arguments = (ctypes.c_void_p * 2)(*map(ctypes.addressof, buffers))
        driver.cuLaunchKernel(kernel, 1, 1, 1, 32, 1, 1, 0, None, arguments)
        driver.cuStreamSynchronize(None)
        return np.frombuffer(ctypes.string_at(buffers[1], 512), "int32").reshape(32, 4)

    return shim.call(launch)


def test_ldmatrix(shim):
    call, traits = (
        ptx.load_matrices(ANY, ANY),
        after(header("cute/atom/copy_traits_sm75.hpp"), "<SM75_U32x4_LDSM_N>"),
    )
    assert instruction(helper(call)) == instruction(
        after(header("cute/arch/copy_sm75.hpp"), "struct SM75_U32x4_LDSM_N")
    )
    # Each lane names a row of its own, in an order that is no layout's.
    rows, words = np.arange(32) * 7 % 32, np.arange(128, dtype="int32")
    body = """for (int i = 0; i < 4; ++i) shared[4 * lane + i] = in[4 * lane + i];
        __syncthreads(); F(out, shared + lane * 7 % 32 * 4);"""
    moved = np.empty(128, "int32")
    moved[layout(traits, "SrcLayout")[:, ::32] // 32] = words.reshape(32, 4)[rows]
    np.testing.assert_array_equal(
        on_a_warp(shim, call, body, words), moved[layout(traits, "DstLayout")[:, ::32] // 32]
    )


@pytest.mark.parametrize(
    ("dtypes", "name", "laid_out_as"),
    [
        (("uint8", "int8"), "16x8x32_S32U8S8S32", "16x8x32_S32S8S8S32"),
        (("int8", "uint8"), "16x8x32_S32S8U8S32", "16x8x32_S32S8S8S32"),
        (("float16",) * 2, "16x8x16_F32F16F16F32", "16x8x16_F16F16F16F16"),
        (("bfloat16",) * 2, "16x8x16_F32BF16BF16F32", "16x8x16_F16F16F16F16"),
    ],
)
def test_mma(shim, dtypes, name, laid_out_as):
    call, rng, is_float = ptx.mma(dtypes, ANY, ANY, ANY), np.random.default_rng(0), "float" in dtypes[0]
    theirs = after(header("cute/arch/mma_sm80.hpp"), f"struct SM80_{name}_TN\n")
    assert instruction(helper(call)) == instruction(theirs)
    assert re.findall(r"%\d+", helper(call))[:10] == re.findall(r"%\d+", theirs)[:10]
    assert re.findall(r'"\((\w)\[(\d)', helper(call))[4:] == re.findall(r'"r"\(([ab])(\d)', theirs)[:6]
    everything = header("cute/atom/mma_traits_sm80.hpp")
    traits, depth = after(everything, f"struct MMA_Traits<SM80_{laid_out_as}_TN>"), 16 if is_float else 32
    a, b = (
        rng.integers(-9, 9, (rows, depth)).astype(dtype)
        if is_float
        else random_codes(rng, (rows, depth), dtype)
        for rows, dtype in zip((16, 8), dtypes, strict=True)
    )
    fragments = [
        side.ravel("F")[layout(traits, f"{letter}Layout")].view("int32")
        for side, letter in ((a, "A"), (b, "B"))
    ]
    body = f"""{"float" if is_float else "int"} c[4] = {{1, 1, 1, 1}}; F(c, in + 6 * lane, in + 6 * lane + 4);
        for (int i = 0; i < 4; ++i) out[i] = c[i];"""
    expected = (a.astype("int32") @ b.astype("int32").T + 1).ravel("F")[layout(everything, "SM80_16x8_Row")]
    np.testing.assert_array_equal(on_a_warp(shim, call, body, np.hstack(fragments)), expected)


def test_cp_async():
    theirs = header("cute/arch/copy_sm80.hpp")
    for size, name in [(4, "CACHEALWAYS"), (8, "CACHEALWAYS"), (16, "CACHEGLOBAL")]:
        ours, copy = helper(ptx.copy_async(size, ANY, ANY)), after(theirs, f"struct SM80_CP_ASYNC_{name}\n")
        assert instruction(ours) == instruction(copy)
        assert f"sizeof(TS) == {size}" in copy[: copy.index("asm")]
        # The 32-bit address of shared memory comes first.
        assert re.findall('"([rl])"', ours) == re.findall('"([rl])"', copy)[:2] == ["r", "l"]
    assert instruction(helper(ptx.commit_copies())) == instruction(after(theirs, "cp_async_fence()"))
    assert instruction(helper(ptx.await_copies(1))) == instruction(after(theirs, "} else {\n    asm"))


@pytest.mark.parametrize("stages", [2, 4])
def test_a_main_loop_leaves_as_many_copies_in_flight(stages):
    (fewer,) = set(
        re.findall(
            r"cp_async_wait<Base::kStages - (\d)>", header("cutlass/gemm/threadblock/mma_multistage.h")
        )
    )
    data, apply = layer(np.random.default_rng(0), 32, 512, 32)
    source = source_of(build(module(apply, data), choose=lambda _: Tiling(32, 32, 16, 16, 64, stages)))
    assert re.findall(r"wait_group (\d)", source) == [str(stages - int(fewer))]
