import numpy as np
import pytest
import torch
from torch import nn

import bridge
from benchmarks import networks, workloads
from benchmarks.gpu.cases import distance
from tests.cuda.harness import artifact, each_arch


def small_cnn():
    body = [networks.conv_bn(16, 24, 1, relu=True), networks.conv_bn(24, 24, 3, 1, 24, relu=True)]
    block = networks.Residual(nn.Sequential(*body, networks.conv_bn(24, 16, 3)))
    return nn.Sequential(
        networks.conv_bn(3, 16, 7, 2, relu=True), nn.MaxPool2d(3, 2, 1), block, *networks.head(16)
    )


def imported(make, shape):
    """The module, an input, the result on this CPU, and the float network's."""
    torch.manual_seed(0)
    inputs = (torch.randn(shape),)
    network = workloads.settle(make(), inputs)
    mod = bridge.from_pytorch_quantized(workloads.fx(network, inputs), inputs)
    data = inputs[0].numpy()
    return mod, data, bridge.compile(mod)(data), network(*inputs).detach().numpy()


@pytest.fixture(scope="module")
def cnn():
    return imported(small_cnn, (2, 3, 21, 19))


@pytest.fixture(scope="module")
def encoder():
    return imported(
        lambda: nn.Sequential(*(networks.EncoderLayer(48, 3, 19, 2) for _ in range(2))), (2, 19, 48)
    )


@each_arch
def test_a_cnn_gives_the_bits_of_x86(card, cnn, arch):
    mod, data, expected, _ = cnn
    assert len(np.unique(expected)) > 50
    np.testing.assert_array_equal(card.run(artifact(mod, arch), [data]).outputs[0], expected)


@each_arch
def test_an_encoder_agrees_with_x86_and_its_layers_share_kernels(card, encoder, arch):
    mod, data, expected, exact = encoder
    packed = artifact(mod, arch)
    assert distance(card.run(packed, [data]).outputs[0], expected) < distance(exact, expected) / 4
    launches = packed.manifest.launches
    assert len({launch.symbol for launch in launches}) <= len(launches) // 2
    assert not any("TVM" in launch.kernel for launch in launches)
