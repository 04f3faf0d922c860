"""torchao's configs, and models that hold a layer for each, so that one compilation tests many."""

import torch
from torch import nn
from torchao import quantization as ao
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from torchao.quantization import MappingType, PerAxis, PerGroup, PerRow, PerTensor

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Graph

DEPTH, UNITS = 96, 37
ASYMMETRIC = MappingType.ASYMMETRIC
Dynamic, Static = ao.Int8DynamicActivationInt8WeightConfig, ao.Int8StaticActivationInt8WeightConfig
Intx, DynamicIntx = ao.IntxWeightOnlyConfig, ao.Int8DynamicActivationIntxWeightConfig
KEEP = {"set_inductor_config": False}
"""By default a config changes Inductor's global settings."""


def _static(zero=None, **options):
    zero = None if zero is None else torch.full((1, 1, 1), zero, dtype=torch.int8)
    return Static(torch.full((1, 1, 1), 0.03), zero, [PerTensor(), PerRow()], **options, **KEEP)


def _each_width(config):
    """Every width, with granularity and symmetry changing at different rates."""
    return {
        f"int{bits}": config(
            getattr(torch, f"int{bits}"),
            (PerGroup(32), PerAxis(0), PerGroup(24))[bits % 3],
            ASYMMETRIC if bits % 2 else MappingType.SYMMETRIC,
        )
        for bits in range(1, 9)
    }


INT8 = {
    "rows": Dynamic(**KEEP),
    "tensor": Dynamic(granularity=PerTensor(), **KEEP),
    "asymmetric_rows": Dynamic(act_mapping_type=ASYMMETRIC, **KEEP),
    "asymmetric_tensor": Dynamic(act_mapping_type=ASYMMETRIC, granularity=PerTensor(), **KEEP),
    "reduced": Dynamic(reduce_range=True, **KEEP),
    "static": _static(),
    "asymmetric_static": _static(-9, act_mapping_type=ASYMMETRIC),
}
WEIGHT_ONLY = _each_width(Intx) | {
    "rows": ao.Int8WeightOnlyConfig(**KEEP),
    "tensor": ao.Int8WeightOnlyConfig(granularity=PerTensor(), **KEEP),
    "groups": ao.Int8WeightOnlyConfig(granularity=PerGroup(16), **KEEP),
    "unclipped": Intx(torch.int4, PerGroup(32), MappingType.SYMMETRIC_NO_CLIPPING_ERR),
    "packed": PrototypeInt4WeightOnlyConfig(32, **KEEP),
}
DYNAMIC_INTX = _each_width(DynamicIntx)


class SideBySide(nn.ModuleDict):
    """Every layer reads the model's input, so a code that rounds the other way in one cannot reach another."""

    def forward(self, x):
        return {name: layer(x) for name, layer in self.items()}


def quantized(layer, config):
    if config is None:
        return layer
    holder = nn.Sequential(layer).eval()
    ao.quantize_(holder, config, lambda module, _: module is layer)
    return holder[0]


def linears(configs, dtype=torch.float32):
    def layer(name):
        return nn.Linear(DEPTH, 48 if name == "packed" else UNITS, dtype=dtype)  # It takes rows in 16s.

    return SideBySide({name: quantized(layer(name), config) for name, config in configs.items()})


def products(mod):
    """By layer: the op, the dtype of its left side, and how many bits a weight has."""
    return {
        node.layer: (node.op, node.inputs[0].dtype, getattr(getattr(node.qnn, "kernel", None), "bits", 8))
        for node in Graph(mod).nodes
        if isinstance(node.qnn, qnn.Dense | qnn.BlockDense) or node.op in ("matmul", "qnn.batch_matmul")
    }


def assert_same(ours, theirs, tolerance=1e-5):
    """As a share of each result's largest value."""
    assert list(ours) == list(theirs)
    for name, expected in theirs.items():
        bound = tolerance * float(expected.abs().max())
        torch.testing.assert_close(
            ours[name], expected, rtol=0, atol=bound, msg=lambda text, n=name: f"{n}: {text}"
        )


def float_weights(mod):
    """Float constants that are too large to be biases or scales."""
    operands = [operand for node in Graph(mod).nodes for operand in node.inputs if operand.is_constant]
    return [operand for operand in operands if operand.dtype == "float32" and operand.size > 1000]
