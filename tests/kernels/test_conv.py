import numpy as np
import pytest
import torch
from tvm import relax

from bridge.relay_ops import qnn
from tests.harness import (
    ARM,
    build_for,
    check_exact,
    each_isa,
    epilogue,
    execute,
    module,
    random_codes,
    random_parameters,
    run,
)


def random_conv(rng, inputs, outputs, groups, axes=2, kernel=None):
    kernel = kernel or tuple(int(number) for number in rng.integers(1, 6 - axes, axes))
    strides, dilation = (tuple(int(number) for number in rng.choice([1, 1, 2, 3], axes)) for _ in range(2))
    padding = tuple(int(number) for number in rng.integers(0, 3, 2 * axes))
    image = [(taps - 1) * gap + int(rng.integers(1, 12)) for taps, gap in zip(kernel, dilation, strict=True)]
    dtype = rng.choice(["uint8", "uint8", "int8"])
    data = random_codes(rng, (int(rng.integers(1, 4)), inputs, *image), dtype)
    weight = random_codes(rng, (outputs, inputs // groups, *kernel), "int8")
    zeros = np.array(0) if rng.random() < 0.7 else rng.integers(-9, 9, outputs, dtype="int32")
    kind = qnn.Conv2d if axes == 2 else qnn.Conv3d
    return kind(int(random_codes(rng, (), dtype)), zeros, strides, padding, dilation, groups), data, weight


def check(isa, rng, conv, data, weight):
    stage = epilogue(rng, conv.reference(data, weight), 1, rng.choice(["uint8", "int8"]), rng.random() < 0.3)
    check_exact(isa, lambda x: stage(conv(x, qnn.constant(weight))), data)


@pytest.mark.parametrize("seed", range(12))
def test_reference_agrees_with_pytorch(seed):
    conv, data, weight = random_conv(np.random.default_rng(seed), 6, 4, 1 + seed % 2, 2 + seed % 3 // 2)
    window = conv.window(weight.shape)
    pads = [part for pair in reversed(list(zip(window.before, window.after, strict=True))) for part in pair]
    image = torch.nn.functional.pad(torch.tensor(data).double() - conv.input_zero_point, pads)
    filters = torch.tensor(conv.centered_weights(weight)).double()
    convolve = torch.conv2d if data.ndim == 4 else torch.conv3d
    expected = convolve(image, filters, None, conv.strides, 0, conv.dilation, conv.groups)
    np.testing.assert_array_equal(conv.reference(data, weight), expected.numpy())


@each_isa
@pytest.mark.parametrize("seed", range(5))
def test_random_convolutions(isa, seed):
    rng = np.random.default_rng(seed)
    groups = [1, 1, 1, 2, 5][seed % 5]
    inputs, outputs = (groups * int(number) for number in rng.integers(1, 80 // groups, 2))
    check(isa, rng, *random_conv(rng, inputs, outputs, groups, kernel=(1, 1) if seed % 5 == 2 else None))


@each_isa
@pytest.mark.parametrize(("channels", "kernel"), [(70, (3, 3)), (19, (5, 5)), (32, (1, 4)), (128, (2, 3))])
def test_depthwise(isa, channels, kernel):
    rng = np.random.default_rng(channels)
    check(isa, rng, *random_conv(rng, channels, channels, channels, kernel=kernel))


@each_isa
def test_first_layer_reads_float_planes(isa):
    rng = np.random.default_rng(0)
    given, weight = random_parameters(rng, "uint8"), random_codes(rng, (16, 3, 7, 7), "int8")
    data = rng.standard_normal((2, 3, 11, 71), "float32")
    conv = qnn.Conv2d(int(given.zero_point), np.array(0), (2, 2), (3, 3, 3, 3), (1, 1))

    def network(x):
        return relax.op.permute_dims(conv(qnn.Quantize(given)(x), qnn.constant(weight)), [0, 2, 3, 1])

    check_exact(isa, network, data, launches=1)


@pytest.mark.parametrize("isa", ["vbmi", "avx2", "portable", *ARM])
@pytest.mark.parametrize("groups", [1, 2])
def test_three_dimensions(isa, groups):
    rng = np.random.default_rng(groups)
    check(isa, rng, *random_conv(rng, 4, 6, groups, axes=3, kernel=(3, 2, 2)))


@pytest.mark.parametrize("isa", ["vbmi", "avx2", *ARM])
@pytest.mark.parametrize(("inputs", "groups"), [(3, 1), (20, 2), (20, 20)])
def test_float_convolution(isa, inputs, groups):
    rng = np.random.default_rng(0)
    data, weight = (
        rng.standard_normal(s, "float32") for s in [(2, inputs, 9, 21), (20, inputs // groups, 3, 3)]
    )
    mod = module(lambda x: relax.op.nn.conv2d(x, qnn.constant(weight), (2, 1), (1, 1), groups=groups), data)
    expected = torch.conv2d(torch.tensor(data), torch.tensor(weight), None, (2, 1), 1, 1, groups)
    np.testing.assert_allclose(run(isa, mod, data), expected.numpy(), atol=1e-4)


def plain_conv(rng, batch, inputs, outputs, image, stride=1, dtype="uint8"):
    conv = qnn.Conv2d(int(random_codes(rng, (), dtype)), np.array(0), (stride, stride), (1, 1, 1, 1), (1, 1))
    return (
        conv,
        random_codes(rng, (batch, inputs, *image), dtype),
        random_codes(rng, (outputs, inputs, 3, 3), "int8"),
    )


def check_totals(isa, conv, data, weight):
    """Returns the kernel's description."""
    mod = module(lambda x: conv(x, qnn.constant(weight)), data)
    built = build_for(isa, mod)
    np.testing.assert_array_equal(execute(built, data), conv.reference(data, weight))
    return next(launch.kernel for launch in built.lowered.launches if launch.multiply_adds)


@pytest.mark.parametrize("isa", ["vbmi", "avx512", "avx_vnni", "avx2", "neon"])
def test_winograd_is_exact(isa):
    rng = np.random.default_rng(0)
    assert "Winograd" in check_totals(isa, *plain_conv(rng, 2, 37, 83, (23, 26), dtype="int8"))


@pytest.mark.parametrize("isa", ["avx512", "avx2"])
@pytest.mark.parametrize("zero_point", [0, -90])
def test_winograd_with_filters_transformed_on_each_call(isa, zero_point):
    """A zero point makes the weights wider than 8 bits."""
    rng = np.random.default_rng(0)
    conv = qnn.Conv2d(17, np.array(zero_point), (1, 1), (1, 1, 1, 1), (1, 1))
    data, weight = random_codes(rng, (2, 37, 14, 15), "uint8"), random_codes(rng, (83, 37, 3, 3), "int8")
    assert check_totals(isa, conv, data, weight).startswith("small Winograd")


@pytest.mark.parametrize(("inputs", "kind"), [(114, "Winograd"), (115, "convolution")])
def test_winograd_up_to_the_largest_total_that_it_can_recover(inputs, kind):
    """114 * 9 * 255 * 128 is just under 2**25."""
    conv = qnn.Conv2d(0, np.array(0), (1, 1), (1, 1, 1, 1), (1, 1))
    weight = np.tile(np.array([-128, 127], "int8")[:, None, None, None], (16, inputs, 3, 3))
    data = np.full((1, inputs, 24, 24), 255, "uint8")
    data[..., 12:] *= np.random.default_rng(0).integers(0, 2, (24, 12), "uint8")
    assert check_totals("avx2", conv, data, weight).startswith(kind)


@pytest.mark.parametrize("isa", ["vbmi", "avx2", *ARM])
@pytest.mark.parametrize(("image", "stride"), [((7, 7), 1), ((14, 13), 2)])
def test_small_images_skip_their_padding(isa, image, stride):
    rng = np.random.default_rng(0)
    assert "small" in check_totals(isa, *plain_conv(rng, 2, 66, 70, image, stride))
