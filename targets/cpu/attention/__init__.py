"""Attention as one kernel, whose scores never leave a thread's cache."""

from tvm import tirx

from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.sizes import is_open
from bridge.targets.cpu.attention.direct import DirectAttention
from bridge.targets.cpu.attention.kernel import Attention
from bridge.targets.cpu.product.tiling import FEW_ROWS
from bridge.targets.cpu.vector.writer import CpuWriter
from bridge.targets.kernel.code import index


def write_attention(writer: CpuWriter, _anchor: Node) -> str:
    blocks, direct = Attention(writer), DirectAttention(writer)
    _, queries, keys = blocks.shape
    # With as many queries as keys, a few of them are little work either way.
    if not direct.applies or queries == keys or (not is_open(queries) and queries > FEW_ROWS):
        blocks.write()
        return blocks.description
    if not is_open(queries):
        direct.write()
        return f"{direct.description}, direct"
    with writer.code.when(is_few := index(queries) <= FEW_ROWS):
        direct.write()
    with writer.code.when(tirx.Not(is_few)):
        blocks.write()
    return f"{blocks.description}, direct if few"
