"""The ways to quantize a model, and the measures that the tests apply to the result."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torch.ao import quantization as tq
from torch.ao.quantization import quantize_fx

import bridge
from benchmarks.workloads import calibrated
from bridge.relay_ops.ir.graph import Graph


class Fn(nn.Module):
    """A module whose forward is `function(self, x)`, with the given children."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, x):
        return self.function(self, x)


def rounded(x):
    """Quantized and dequantized, in ops that torch.export takes."""
    ops, codes = torch.ops.quantized_decomposed, (1 / 8, 0, -128, 127, torch.int8)
    return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *codes), *codes)


def with_stubs(model, qconfig=None):
    wrapped = nn.Sequential(tq.QuantStub(), copy.deepcopy(model), tq.DeQuantStub()).eval()
    wrapped.qconfig = qconfig or tq.get_default_qconfig(torch.backends.quantized.engine)
    for module in wrapped.modules():
        if isinstance(module, nn.modules.conv._ConvTransposeNd) and qconfig is None:
            module.qconfig = tq.default_qconfig  # PyTorch cannot convert these per channel.
    return wrapped


def eager_observed(model, inputs, qconfig=None):
    return calibrated(tq.prepare(with_stubs(model, qconfig)), inputs)


def eager_qat(model, inputs, qconfig=None):
    prepared = tq.prepare_qat(with_stubs(model, qconfig or tq.get_default_qat_qconfig("x86")).train())
    return calibrated(prepared.eval(), inputs).apply(tq.disable_observer)


def eager(model, inputs, qconfig=None):
    return tq.convert(eager_observed(model, inputs, qconfig))


def _mapping(qconfig, default):
    return tq.QConfigMapping().set_global(qconfig) if qconfig else default(torch.backends.quantized.engine)


def fx_observed(model, inputs, qconfig=None):
    mapping = _mapping(qconfig, tq.get_default_qconfig_mapping)
    return calibrated(quantize_fx.prepare_fx(copy.deepcopy(model).eval(), mapping, inputs), inputs)


def fx_qat(model, inputs, qconfig=None):
    mapping = _mapping(qconfig, tq.get_default_qat_qconfig_mapping)
    prepared = quantize_fx.prepare_qat_fx(copy.deepcopy(model).train(), mapping, inputs)
    return calibrated(prepared.eval(), inputs).apply(tq.disable_observer)


def fx(model, inputs, qconfig=None):
    return quantize_fx.convert_fx(fx_observed(model, inputs, qconfig))


def reference(model, inputs, qconfig=None):
    return quantize_fx.convert_to_reference_fx(fx_observed(model, inputs, qconfig))


def dynamic(model, _inputs=None):
    return tq.quantize_dynamic(model)


def pt2e_prepared(model, inputs, kwargs=None, dynamic_shapes=None, **options):
    from torchao.quantization.pt2e import quantize_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    config = x86.get_default_x86_inductor_quantization_config(**options)
    prepare = quantize_pt2e.prepare_qat_pt2e if options.get("is_qat") else quantize_pt2e.prepare_pt2e
    exported = torch.export.export(
        copy.deepcopy(model), inputs, kwargs, dynamic_shapes=dynamic_shapes
    ).module()
    quantizer = x86.X86InductorQuantizer().set_global(config).set_function_type_qconfig(torch.matmul, config)
    prepared = prepare(exported, quantizer)
    with torch.no_grad():
        prepared(*inputs, **(kwargs or {}))
    return prepared


def pt2e(model, inputs, kwargs=None, **options):
    from torchao.quantization.pt2e import quantize_pt2e

    return quantize_pt2e.convert_pt2e(pt2e_prepared(model, inputs, kwargs, **options))


def ops_of(mod):
    return Counter(node.op for node in Graph(mod).nodes)


def float_products(mod):
    return [node for node in Graph(mod).nodes if node.op == "matmul" or node.op.startswith("nn.conv")]


def run(model, *inputs):
    return bridge.compile(bridge.from_pytorch_quantized(model, inputs))(*inputs)


def steps_apart(ours, theirs, step=None):
    """In steps of the quantized output, which are found from `theirs` if not given."""
    step = step or theirs.unique().diff().min()
    assert ours.shape == theirs.shape
    assert theirs.unique().numel() > 4, "the expected output is saturated"
    return ((ours - theirs).abs() / step).round()


def distance(output, exact):
    return float((output - exact).norm() / exact.norm())


def assert_within_bound(ours, source, exact):
    """A whole network is at most 1.2 times as far from the float model as the source's own int8 run."""
    assert distance(source, exact) < 0.5, "the source is too far off to judge by"
    assert distance(ours, exact) <= 1.2 * distance(source, exact)


def script_function(name):
    """torch.jit.trace and the like, which newer versions of PyTorch lack."""
    if not hasattr(torch.jit, name):
        pytest.skip(f"this PyTorch has no torch.jit.{name}")
    return getattr(torch.jit, name)


def traced(model, inputs):
    return script_function("trace")(model, inputs)
