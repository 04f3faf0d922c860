import numpy as np
import pytest
import torch
from tvm import relax

from bridge.relay_ops import qnn
from tests.cuda.harness import check_exact, each_arch, run
from tests.harness import epilogue, random_codes, random_parameters
from tests.kernels.test_conv import random_conv


def check(card, rng, conv, data, weight, kernel, arch=80):
    """With channels last on both sides, as they are inside a network."""
    stage = epilogue(rng, conv.reference(data, weight), 1, rng.choice(["uint8", "int8"]), rng.random() < 0.3)
    last, first = [0, *range(2, data.ndim), 1], [0, data.ndim - 1, *range(1, data.ndim - 1)]

    def network(x):
        return relax.op.permute_dims(stage(conv(relax.op.permute_dims(x, first), qnn.constant(weight))), last)

    check_exact(card, network, np.ascontiguousarray(data.transpose(last)), arch=arch, kernels=[kernel])


@each_arch
@pytest.mark.parametrize(
    ("inputs", "outputs", "groups"),
    [(32, 48, 1), (24, 35, 1), (20, 18, 1), (7, 9, 1), (32, 24, 2), (15, 10, 5), (3, 51, 3)],
)
def test_windows_groups_and_every_alignment(card, arch, inputs, outputs, groups):
    rng = np.random.default_rng(inputs + outputs + arch)
    check(card, rng, *random_conv(rng, inputs, outputs, groups), "convolution", arch)


def test_three_dimensions(card):
    rng = np.random.default_rng(0)
    check(card, rng, *random_conv(rng, 8, 6, 2, axes=3), "convolution")


@pytest.mark.parametrize(
    ("channels", "kernel"), [(72, (3, 3)), (19, (5, 5)), (6, (1, 4)), (8, (2, 1, 3))], ids=str
)
def test_depthwise(card, channels, kernel):
    rng = np.random.default_rng(channels)
    check(card, rng, *random_conv(rng, channels, channels, channels, len(kernel), kernel), "depthwise")


def test_first_layer_reads_float_planes(card):
    rng = np.random.default_rng(0)
    given, weight = random_parameters(rng, "uint8"), random_codes(rng, (16, 3, 7, 7), "int8")
    conv = qnn.Conv2d(int(given.zero_point), np.array(0), (2, 2), (3, 3, 3, 3), (1, 1))

    def network(x):
        return relax.op.permute_dims(conv(qnn.Quantize(given)(x), qnn.constant(weight)), [0, 2, 3, 1])

    check_exact(card, network, rng.standard_normal((2, 3, 11, 31), "float32"), kernels=["mma"])


def test_float_convolution_over_three_axes(card):
    rng = np.random.default_rng(0)
    data, weight = (rng.standard_normal(shape, "float32") for shape in [(2, 4, 4, 5, 6), (5, 4, 2, 3, 2)])
    (result,) = run(card, lambda x: relax.op.nn.conv3d(x, qnn.constant(weight), padding=1), data)
    np.testing.assert_allclose(
        result, torch.conv3d(torch.tensor(data), torch.tensor(weight), padding=1), atol=1e-4
    )


@pytest.mark.parametrize(("inputs", "groups"), [(3, 1), (20, 2), (20, 20)])
def test_float_convolution(card, inputs, groups):
    rng = np.random.default_rng(0)
    data, weight = (
        rng.standard_normal(s, "float32") for s in [(2, inputs, 9, 11), (20, inputs // groups, 3, 3)]
    )
    (result,) = run(
        card, lambda x: relax.op.nn.conv2d(x, qnn.constant(weight), (2, 1), (1, 1), groups=groups), data
    )
    expected = torch.conv2d(torch.tensor(data), torch.tensor(weight), None, (2, 1), 1, 1, groups)
    np.testing.assert_allclose(result, expected.numpy(), atol=1e-4)
