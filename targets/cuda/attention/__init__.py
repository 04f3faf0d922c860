"""Attention as one kernel, whose scores stay in registers. A few queries take two launches that share out the keys."""

from tvm import tirx

from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.sizes import is_open
from bridge.targets.cuda.attention.direct import write_direct
from bridge.targets.cuda.attention.tiles import TiledAttention
from bridge.targets.cuda.device.grid import int32
from bridge.targets.cuda.device.writer import CudaWriter
from bridge.targets.cuda.product.thin import THIN


def write_attention(writer: CudaWriter, _anchor: Node) -> str:
    tiles = TiledAttention(writer)
    _, queries, keys = tiles.shape
    # With as many queries as keys, a few of them are little work either way.
    if queries == keys or (not is_open(queries) and queries > THIN):
        tiles.write()
        return tiles.description
    if not is_open(queries):
        write_direct(writer)
        return "attention, direct"
    with writer.code.when(is_few := int32(queries) <= THIN):
        write_direct(writer)
    with writer.code.when(tirx.Not(is_few)):
        tiles.write()
    return f"{tiles.description}, direct if few"
