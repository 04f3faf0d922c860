"""Look codes up in a table of 256 entries, without leaving the registers where that is faster."""

import numpy as np

from bridge.targets.cpu.vector.chunks import Chunk, Packed, Vectors
from bridge.targets.cpu.vector.expressions import bits_as, concat, interleave, part
from bridge.targets.cpu.vector.isa import Isa
from bridge.targets.cpu.vector.memory import Pointer
from bridge.targets.kernel.code import Expr


def stored_form(isa: Isa, entries: np.ndarray) -> np.ndarray:
    """The floats as they are, if they are gathered; else a table of the entries' first bytes, and so on."""
    if _is_gathered(isa, entries.dtype.name):
        return entries
    return np.stack([isa.prepare_table(plane) for plane in entries.view("uint8").reshape(256, -1).T])


def look_up(table: Pointer, dtype: str, codes: Chunk) -> Chunk:
    """`table` holds the `stored_form` of entries of this dtype."""
    lanes, isa = codes.lanes, codes.isa
    if _is_gathered(isa, dtype):
        return Vectors(lanes, dtype, lanes.map(lambda keys: _gather(table, keys, isa.lanes), codes.ints()))
    keys = bits_as("uint8", codes.packed())
    if dtype != "float32":
        return Packed(lanes, dtype, isa.look_up(table, keys, lanes.count))
    planes = [isa.look_up(table + 256 * byte, keys, lanes.count) for byte in range(4)]
    starts = range(0, lanes.count, isa.lanes)
    words = [interleave([part(plane, start, isa.lanes) for plane in planes]) for start in starts]
    return Vectors(lanes, dtype, lanes.map(lambda word: bits_as(dtype, word), words))


def _is_gathered(isa: Isa, dtype: str) -> bool:
    return dtype == "float32" and not isa.has_byte_permutes


def _gather(table: Pointer, keys: Expr, lanes: int) -> Expr:
    offsets = table.code.let((keys & 255) * 4)
    return concat([(table + part(offsets, lane, 1).astype("int64")).load("float32") for lane in range(lanes)])
