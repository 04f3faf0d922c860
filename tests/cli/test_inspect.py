import json

import torch
from torch import nn
from torch.ao import quantization as tq
from torch.ao.quantization import quantize_fx

import bridge
from bridge.tables import format_table


def test_layers_in_integers_and_in_float(tvmc, source, monkeypatch):
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 4)).eval()
    mapping = tq.get_default_qconfig_mapping("x86").set_module_name("2", None)
    prepared = quantize_fx.prepare_fx(model, mapping, (source.x,))
    prepared(source.x)
    quantized = quantize_fx.convert_fx(prepared)
    torch.export.save(bridge.export_quantized(quantized, source.x), "mixed.pt2")

    layers = {layer["path"]: layer for layer in json.loads(tvmc("inspect mixed.pt2 --json").out)}
    assert [layers[path]["arithmetic"] for path in "012"] == ["integer", "float", "float"]
    assert "layer_norm" in layers["1"]["why_float"] and "not quantized" in layers["2"]["why_float"]
    first = quantized.get_submodule("0")
    assert f"out uint8 {first.scale:.4g} zero {first.zero_point}" in layers["0"]["scales"]
    assert all(layers[path]["kernels"] for path in "012")

    for columns in (50, 80):
        monkeypatch.setenv("COLUMNS", str(columns))
        for file in ("mixed.pt2", "model.tar"):
            assert max(map(len, tvmc(f"inspect {file}").out.splitlines())) <= columns
    monkeypatch.setenv("COLUMNS", "160")
    table = tvmc("inspect mixed.pt2").out
    assert layers["0"]["multiply_adds"] == source.x.numel() * 16 and "Multiply-adds: 80% in integers" in table
    assert layers["0"]["kernels"][0] in table and "1 in integers, 2 in float" in table


def test_an_artifact(tvmc):
    printed = tvmc("inspect model.tar").out
    assert "'x' float32[2, 9, 16]" in printed and "body.2" in printed
    assert json.loads(tvmc("inspect model.tar --json").out)["format_version"] == 2


def test_names_stay_text_in_tables():
    table = format_table(["layer", "n"], [["a\x1b[2J\né", "10"]], numeric=[1])
    assert table == "layer         n\na\\x1b[2J\\né  10"
