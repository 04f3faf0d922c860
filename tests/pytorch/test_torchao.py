"""Models from torchao's `quantize_`, against torchao's own run."""

import pytest
import torch
import tvm
from torch.export import Dim
from torchao.kernel import intmm

import bridge
from tests.pytorch import configs
from tests.pytorch.configs import DEPTH, assert_same, linears, products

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


@pytest.mark.parametrize("is_open", [False, True], ids=["fixed", "open"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_config_as_a_module_and_as_a_saved_program(family, is_open, tmp_path):
    chosen, expected = FAMILIES[family]
    model, x, axes = linears(chosen), tokens(3, 5), OPEN if is_open else None
    mod = bridge.from_pytorch_quantized(model, x, dynamic_shapes=axes)
    assert products(mod) == {name: expected(name) for name in chosen}
    compiled = bridge.compile(mod)
    for given in [x, tokens(1, 1), tokens(2, 19)] if is_open else [x]:
        assert_same(compiled(given), model(given))

    torch.export.save(torch.export.export(model, (x,), dynamic_shapes=axes), tmp_path / "model.pt2")
    saved = bridge.from_pytorch_quantized(tmp_path / "model.pt2")
    assert products(saved) == products(mod)
    assert_same(bridge.compile(saved)(given), model(given))


@pytest.mark.parametrize("axes", [None, OPEN], ids=["fixed", "open"])
def test_the_importing_cpu_changes_nothing(axes, monkeypatch):
    model, x, mods = linears(configs.INT8), tokens(3, 5), []
    for has_vnni, has_amx in [(False, False), (True, False), (True, True)]:
        monkeypatch.setattr(intmm, "_cpu_is_vnni_supported", lambda answer=has_vnni: answer)
        monkeypatch.setattr(intmm, "_cpu_is_amx_tile_supported", lambda answer=has_amx: answer)
        mods.append(bridge.from_pytorch_quantized(model, x, dynamic_shapes=axes))
    for mod in mods[1:]:
        tvm.ir.assert_structural_equal(mod, mods[0])
