"""Models from torchao's `quantize_`, against torchao's own run."""

import gc
import subprocess
import sys

import pytest
import torch
import tvm
from torch import nn
from torch.export import Dim
from torchao import quantization as ao
from torchao.kernel import intmm
from torchao.prototype._nf4tensor_api import NF4WeightOnlyConfig
from torchao.prototype.mx_formats import NVFP4WeightOnlyConfig
from torchao.prototype.smoothquant import SmoothQuantConfig
from torchao.quantization import PerAxis, PerGroup, qat

import bridge
from bridge.frontend.pytorch import capture_model
from bridge.frontend.pytorch.tape import Tape
from tests.pytorch import configs
from tests.pytorch.configs import (
    DEPTH,
    UNITS,
    SideBySide,
    assert_same,
    float_weights,
    linears,
    products,
    quantized,
)
from tests.pytorch.flows import Fn

OPEN = ({0: Dim("batch"), 1: Dim("tokens")},)


def tokens(*shape):
    """Rows of unlike ranges, one of them zeros and one positive."""
    x = torch.randn(*shape, DEPTH) * torch.rand(*shape, 1)
    if shape[1] > 2:
        x[0, 1], x[0, 2] = 0, x[0, 2].abs()
    return x


def bits_of(name):
    return 4 if name in ("unclipped", "packed") else int(name[3:]) if name.startswith("int") else 8


FAMILIES = {
    "int8": (configs.INT8, lambda name: ("qnn.dense", "int8", 8)),
    "weight_only": (configs.WEIGHT_ONLY, lambda name: ("qnn.block_dense", "float32", bits_of(name))),
    "dynamic_intx": (
        configs.DYNAMIC_INTX,
        lambda name: (
            ("qnn.dense", "int8", 8) if name == "int7" else ("qnn.block_dense", "int8", bits_of(name))
        ),
    ),
}


@pytest.mark.parametrize(
    ("form", "axes"),
    [
        pytest.param("module", None, id="fixed module"),
        pytest.param("file", OPEN, id="open file"),
        pytest.param("module", OPEN, id="open module", marks=pytest.mark.slow),
        pytest.param("file", None, id="fixed file", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_config(family, form, axes, tmp_path):
    chosen, expected = FAMILIES[family]
    model, x = linears(chosen), tokens(3, 5)
    if form == "module":
        mod = bridge.from_pytorch_quantized(model, x, dynamic_shapes=axes)
    else:
        torch.export.save(torch.export.export(model, (x,), dynamic_shapes=axes), tmp_path / "model.pt2")
        mod = bridge.from_pytorch_quantized(tmp_path / "model.pt2")
    assert products(mod) == {name: expected(name) for name in chosen}
    assert not float_weights(mod)
    compiled = bridge.compile(mod)
    for given in [x, tokens(1, 1), tokens(2, 19)] if axes else [x]:
        assert_same(compiled(given), model(given))


@pytest.mark.parametrize("axes", [None, OPEN], ids=["fixed", "open"])
def test_the_importing_cpu_changes_nothing(axes, monkeypatch):
    model, x, mods = (
        linears({name: configs.INT8[name] for name in ("rows", "asymmetric_static")}),
        tokens(3, 5),
        [],
    )
    for has_vnni, has_amx in [(False, False), (True, False), (True, True)]:
        monkeypatch.setattr(intmm, "_cpu_is_vnni_supported", lambda answer=has_vnni: answer)
        monkeypatch.setattr(intmm, "_cpu_is_amx_tile_supported", lambda answer=has_amx: answer)
        mods.append(bridge.from_pytorch_quantized(model, x, dynamic_shapes=axes))
    for mod in mods[1:]:
        tvm.ir.assert_structural_equal(mod, mods[0])


def test_an_import_with_open_axes_frees_its_copies_of_the_weights():
    def tapes():
        gc.collect()
        return sum(type(found) is Tape for found in gc.get_objects())

    before = tapes()
    bridge.from_pytorch_quantized(linears({"layer": configs.INT8["rows"]}), tokens(3, 5), dynamic_shapes=OPEN)
    assert tapes() <= before


W4, W4A8 = configs.Intx(torch.int4, PerGroup(32)), configs.DynamicIntx(torch.int4, PerGroup(32))


def in_two_steps(first, second, x):
    model = nn.Sequential(nn.Linear(DEPTH, UNITS)).eval()
    ao.quantize_(model, first)
    model(x)
    ao.quantize_(model, second)
    return model[0]


def test_smoothquant():
    x = tokens(3, 5) * torch.logspace(-1, 1, DEPTH)
    bases = {
        "dynamic": configs.INT8["rows"],
        "static": configs.Static(granularity=ao.PerTensor(), **configs.KEEP),
    }
    steps = {
        name: [SmoothQuantConfig(base, step) for step in ("prepare", "convert")]
        for name, base in bases.items()
    }
    model = SideBySide({name: in_two_steps(*pair, x) for name, pair in steps.items()})
    mod = bridge.from_pytorch_quantized(model, x)
    assert products(mod) == dict.fromkeys(bases, ("qnn.dense", "int8", 8))
    assert_same(bridge.compile(mod)(x), model(x))


def test_qat_before_and_after_convert():
    x, fake = tokens(3, 5), qat.IntxFakeQuantizeConfig
    model = linears(
        {
            "prepared": qat.QATConfig(W4A8, step="prepare"),
            "weight_only": qat.QATConfig(ao.Int4WeightOnlyConfig(32, **configs.KEEP), step="prepare"),
            "custom": qat.QATConfig(
                activation_config=fake(torch.uint8, "per_token", is_symmetric=False),
                weight_config=fake(torch.int3, "per_channel", is_symmetric=False),
                step="prepare",
            ),
        }
    )
    model["converted"] = in_two_steps(*(qat.QATConfig(W4A8, step=step) for step in ("prepare", "convert")), x)
    expected = {
        "prepared": ("qnn.block_dense", "int8", 4),
        "weight_only": ("qnn.block_dense", "float32", 4),
        "custom": ("qnn.block_dense", "int8", 3),
        "converted": ("qnn.block_dense", "int8", 4),
    }
    mod = bridge.from_pytorch_quantized(model, x, dynamic_shapes=OPEN)
    assert products(mod) == expected
    given = tokens(2, 7)
    assert_same(bridge.compile(mod)(given), model(given))
    assert products(bridge.from_pytorch_quantized(torch.export.export(model, (x,)))) == expected


@pytest.mark.parametrize("form", ["decomposed", "export_quantized"])
def test_programs_without_torchaos_ops(form):
    model, x = linears({"w8a8": configs.INT8["asymmetric_rows"], "w4": W4, "w4a8": W4A8}), tokens(3, 5)
    if form == "decomposed":
        program = torch.export.export(model, (x,)).run_decompositions()
    else:
        program = bridge.export_quantized(model, x)
    assert_same(program.module()(x), model(x))
    assert_same(dict(zip(model, capture_model(program).module(x), strict=True)), model(x))
    assert products(bridge.from_pytorch_quantized(program)) == {
        "w8a8": ("qnn.dense", "int8", 8),
        "w4": ("qnn.block_dense", "float32", 4),
        "w4a8": ("qnn.block_dense", "int8", 4),
    }


def test_embeddings_and_a_tied_head():
    tables = {
        "int4": W4,
        "rows": configs.WEIGHT_ONLY["rows"],
        "asymmetric": configs.Intx(torch.int8, PerAxis(0), configs.ASYMMETRIC),
    }
    model = SideBySide(
        {name: quantized(nn.Embedding(51, DEPTH, 0), config) for name, config in tables.items()}
    )
    head = nn.Linear(DEPTH, 51, bias=False)
    head.weight = model["int4"].weight
    model["tied"] = Fn(lambda self, ids: self.head(self.table(ids).tanh()), table=model["int4"], head=head)
    mod = bridge.from_pytorch_quantized(model, torch.zeros(3, 5, dtype=torch.int64), dynamic_shapes=OPEN)
    assert products(mod) == {"tied.head": ("qnn.block_dense", "float32", 4)}
    assert not float_weights(mod)
    ids = torch.arange(51).view(3, 17)
    assert_same(bridge.compile(mod)(ids), model(ids))


@pytest.mark.parametrize("axes", [None, ({0: Dim("batch"), 3: Dim("width", min=6)},)], ids=["fixed", "open"])
def test_convolutions(axes):
    groups, channels = configs.Intx(torch.int4, PerGroup(8), configs.ASYMMETRIC), configs.Intx(torch.int8)
    layers = {
        "groups": quantized(nn.Conv2d(16, 13, (3, 2), (2, 1), (1, 2), (1, 2)), groups),
        "channels": quantized(nn.Conv2d(16, 5, 4, 4, bias=False), channels),
        "grouped": quantized(nn.Conv2d(16, 6, 3, groups=2), channels),
        "short_blocks": quantized(nn.Conv2d(16, 6, 3), configs.Intx(torch.int4, PerGroup(2))),
    }
    model, x = SideBySide(layers), torch.randn(2, 16, 9, 11)
    mod = bridge.from_pytorch_quantized(model, x, dynamic_shapes=axes)
    assert products(mod) == {
        "groups": ("qnn.block_dense", "float32", 4),
        "channels": ("qnn.block_dense", "float32", 8),
    }
    given = torch.randn(1, 16, 9, 14) if axes else x
    assert_same(bridge.compile(mod)(given), model(given))


def test_layers_of_one_output_on_a_vector():
    chosen = {
        "w8a8": configs.INT8["rows"],
        "w8": configs.WEIGHT_ONLY["rows"],
        "w4a8": configs.DYNAMIC_INTX["int4"],
    }
    model = SideBySide({name: quantized(nn.Linear(7, 1), config) for name, config in chosen.items()})
    x = torch.randn(7)
    assert_same(bridge.compile(bridge.from_pytorch_quantized(model, x))(x), model(x))


def test_byte_constants_that_are_no_weights_keep_their_values():
    def forward(self, x):
        mask = self.mask.float()
        return {
            "negative": x + (mask * -3 + 0.1),
            "zero": x + (mask * 0 + 2),
            "infinite": (x + (mask + 1) * float("inf")).sigmoid(),
            "clamped": x[:, int(mask.sum()) % 5] * (mask * 9).round().clamp(-2, 5)[:, 0],
            "layer": self.layer(x),
        }

    model = Fn(
        forward, mask=torch.randint(0, 2, (4, DEPTH), dtype=torch.uint8), layer=linears({"w": W4})["w"]
    )
    x = torch.randn(4, DEPTH)
    assert_same(bridge.compile(bridge.from_pytorch_quantized(model, x))(x), model(x))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (ao.Float8WeightOnlyConfig(**configs.KEEP), "float8_e4m3fn is not supported"),
        (NVFP4WeightOnlyConfig(), "MX or NVFP4"),
        (
            qat.QATConfig(weight_config=qat.Float8FakeQuantizeConfig(), step="prepare"),
            "float8 is not supported",
        ),
        (NF4WeightOnlyConfig(), "NF4Tensor is not supported"),
    ],
    ids=["float8", "nvfp4", "float8 qat", "nf4"],
)
def test_weights_that_are_no_integers_are_refused_beside_others(config, message):
    layers = [quantized(nn.Linear(128, 128, dtype=torch.bfloat16), each) for each in (W4, config)]
    with pytest.raises(bridge.UnsupportedModelError, match=rf"\n  1 .*{message}.*IntxWeightOnlyConfig"):
        bridge.from_pytorch_quantized(nn.Sequential(*layers), torch.zeros(2, 128, dtype=torch.bfloat16))


@pytest.mark.slow
@pytest.mark.parametrize("config", [W4A8, qat.QATConfig(W4A8, step="prepare")], ids=["tensors", "only ops"])
def test_the_command_takes_a_file_in_a_process_that_has_not_imported_torchao(config, tmp_path):
    model = linears({"layer": config})
    x, path, artifact = tokens(3, 5), tmp_path / "model.pt2", tmp_path / "model.tar"
    torch.export.save(torch.export.export(model, (x,)), path)
    subprocess.run([sys.executable, "-m", "bridge", "compile", path, "-o", artifact], check=True)
    assert_same(bridge.load(artifact)(x), model(x))


def test_a_file_says_that_it_needs_torchao_and_its_export_does_not(tmp_path, monkeypatch):
    model, x = linears({"layer": configs.WEIGHT_ONLY["rows"]}), tokens(3, 5)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "own.pt2")
    torch.export.save(bridge.export_quantized(model, x), tmp_path / "ours.pt2")
    monkeypatch.setitem(sys.modules, "torchao.quantization", None)
    with pytest.raises(bridge.UnsupportedModelError, match="pip install torchao"):
        bridge.from_pytorch_quantized(tmp_path / "own.pt2")
    assert products(bridge.from_pytorch_quantized(tmp_path / "ours.pt2"))["layer"][0] == "qnn.block_dense"
