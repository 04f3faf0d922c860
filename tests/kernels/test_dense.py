import numpy as np
import pytest
from tvm import relax

from bridge.relay_ops import qnn, sizes
from bridge.relay_ops.quantization import Quantization
from tests.harness import (
    ARM,
    artifact_of,
    check_exact,
    each_isa,
    epilogue,
    random_codes,
    random_parameters,
    tiled,
)
from tests.kernels.open_harness import check_sizes, open_module


def layer(rng, rows, depth, units, dtype="uint8"):
    """Random codes, and a function that applies a random layer to them."""
    weight_dtype = rng.choice(["int8", "int8", "uint8"])
    data, weight = random_codes(rng, (rows, depth), dtype), random_codes(rng, (units, depth), weight_dtype)
    zeros = [
        np.array(128 * (weight_dtype == "uint8")),
        *(random_codes(rng, s, weight_dtype) for s in [(), (units, 1)]),
    ]
    dense = qnn.Dense(int(random_codes(rng, (), dtype)), zeros[rng.integers(3)].astype("int32"))
    stage = epilogue(rng, dense.reference(data, weight), 1, rng.choice(["uint8", "int8"]), rng.random() < 0.3)
    return data, lambda x: stage(dense(x, qnn.constant(weight)))


@each_isa
@pytest.mark.parametrize("seed", range(6))
def test_random_layers_of_any_rank(isa, seed):
    rng = np.random.default_rng(seed)
    leading = tuple(int(number) for number in rng.integers(1, 8, seed % 4))
    depth, units = (int(number) for number in rng.integers(1, 150, 2))
    codes, apply = layer(rng, int(np.prod(leading)), depth, units, rng.choice(["uint8", "int8"]))
    given = random_parameters(rng, codes.dtype.name)
    data = qnn.Dequantize(given).reference(codes).reshape(*leading, depth)
    data += rng.choice([0, 0.5, -0.5], data.shape).astype("float32") * given.scale

    def network(x):
        rows = relax.op.reshape(qnn.Quantize(given)(x), codes.shape)
        return relax.op.reshape(apply(rows), (*leading, units))

    check_exact(isa, network, data, launches=1)


@each_isa
@pytest.mark.parametrize("shape", [(1, 512, 200), (211, 64, 65), (13, 1, 1)])
def test_one_row_many_blocks_and_one_element(isa, shape):
    data, apply = layer(np.random.default_rng(1), *shape)
    check_exact(isa, apply, data, launches=1)


@each_isa
def test_extreme_codes_do_not_saturate(isa):
    """Two neighbouring products of 255 and -128 overflow the 16 bits of pmaddubsw."""
    weight = np.tile(np.array([[-128], [127]], "int8"), (9, 256))
    check_exact(
        isa, lambda x: qnn.Dense(0, np.array(0))(x, qnn.constant(weight)), np.full((7, 256), 255, "uint8")
    )


@each_isa
def test_wide_activations_with_zero_points_along_the_depth(isa):
    rng = np.random.default_rng(2)
    weight, zeros = random_codes(rng, (21, 37), "int8"), rng.integers(-100, 100, (1, 37), dtype="int32")
    data = random_codes(rng, (10, 37), "int16")
    check_exact(isa, lambda x: qnn.Dense(0, zeros)(x, qnn.constant(weight)), data, launches=1)


@each_isa
def test_residual_add_and_table_join_the_epilogue(isa):
    rng = np.random.default_rng(3)
    data, weight = random_codes(rng, (15, 40), "uint8"), random_codes(rng, (70, 40), "int8")
    dense = qnn.Dense(120, np.array(0))
    stage = epilogue(rng, dense.reference(data, weight), 1, "uint8")
    add = qnn.Add(stage.output, random_parameters(rng, "int8"), random_parameters(rng, "uint8", 0.1))
    table = qnn.Lookup(random_codes(rng, 256, "int8"))

    def network(x, skip):
        return qnn.Dequantize(Quantization.of(0.1, 3, "int8"))(
            table(add(stage(dense(x, qnn.constant(weight))), skip))
        )

    check_exact(isa, network, data, random_codes(rng, (15, 70), "int8"), launches=1)


@pytest.mark.parametrize("tiling", [(1, 1, 1, 1, False), (5, 2, 3, 4, True), (3, 6, 15, 2, True)], ids=str)
def test_every_tiling_gives_the_same_bits(tiling):
    data, apply = layer(np.random.default_rng(4), 43, 101, 170)
    fields = dict(zip(("rows", "vectors", "blocks", "unroll", "prefetch"), tiling, strict=True))
    check_exact("avx2", apply, data, choose=tiled(**fields))


@pytest.mark.parametrize("isa", ["vbmi", "avx2", *ARM])
def test_tensors_larger_than_the_cache(isa):
    data, apply = layer(np.random.default_rng(5), 17_000, 64, 64)
    check_exact(isa, apply, data, launches=1)


@each_isa
@pytest.mark.parametrize("units", [16, 7])
def test_a_table_after_a_narrow_panel_sees_every_code(isa, units):
    table = qnn.Lookup(np.random.default_rng(6).permutation(qnn.all_codes("uint8")))
    unchanged = qnn.Requantize(np.array(1, "f"), np.array(0, "f"), 1, Quantization.of(1, 0))
    identity = qnn.constant(np.eye(units, dtype="int8"))
    data = np.resize(qnn.all_codes("uint8"), (40, units))
    check_exact(isa, lambda x: table(unchanged(qnn.Dense(0, np.array(0))(x, identity))), data, launches=1)


@each_isa
@pytest.mark.parametrize("rows", [1, 3])
def test_few_rows_read_several_panels_at_once(isa, rows):
    data, apply = layer(np.random.default_rng(7), rows, 1011, 301)
    check_exact(isa, apply, data, launches=1)


@pytest.mark.parametrize("isa", ["avx2", "avx512_vnni", *ARM])
def test_open_rows_stream_the_same_copy_of_the_weights(isa):
    weight = random_codes(np.random.default_rng(8), (301, 1011), "int8")
    mod = open_module(
        lambda emit, x: qnn.Dense(3, np.array(0))(x, qnn.constant(weight)),
        ((sizes.axis("rows"), 1011), "uint8"),
    )
    built = check_sizes(isa, mod, [1, 2, 31])
    assert "streamed if small" in built.lowered.launches[0].kernel
    assert artifact_of(built).weights.size < 1.2 * weight.size
