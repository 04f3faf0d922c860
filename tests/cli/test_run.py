import json
import os
from pathlib import Path

import numpy as np
import pytest

import bridge
from tests.runtime.modules import pair


def test_inputs_to_outputs(tvmc, source):
    np.save("x.npy", source.x.numpy())
    np.savez_compressed("fortran.npz", x=np.asfortranarray(source.x.numpy()))
    for flags in ("-i inputs.npz -o y.npz", "--inputs x.npy --outputs y", "-i fortran.npz --output y.npz"):
        tvmc(f"run model.tar --device cpu --threads 1 {flags}")
        with np.load("y.npz") as outputs:
            assert list(outputs) == ["output_0"]
            source.check(outputs["output_0"])
        os.remove("y.npz")


def test_missing_inputs_are_filled_with_a_warning(tvmc):
    pair().save("pair.tar")
    np.savez("a.npz", **{"a b": np.float32([3, 4, 5])})
    assert "a.npz lacks 'self'" in tvmc("run pair.tar -i a.npz --fill-mode ones -o y.npz").err
    assert {name: array.tolist() for name, array in np.load("y.npz").items()} == {
        "output_0": [2, 3, 4],
        "output_1": [3, 4, 5],
    }
    for name in ("first", "second"):
        tvmc(f"run pair.tar -o {name}.npz")
    first, second = (np.load(f"{name}.npz")["output_0"] for name in ("first", "second"))
    assert first.all() and (first == second).all()


def test_print_top(tvmc):
    pair().save("pair.tar")
    np.savez("a.npz", **{"a b": np.float32([3, 9, 5])})
    assert tvmc("run pair.tar -i a.npz --fill-mode zeros --print-top 2").out == "[[1. 2.]\n [9. 5.]]\n"


def test_print_time(tvmc):
    title, header, figures = tvmc("run model.tar --print-time --repeat 3 --number 2").out.splitlines()
    assert title == "Execution time summary:"
    assert header.replace("(ms)", "").split() == ["mean", "median", "max", "min", "std"]
    mean, median, largest, smallest, _ = map(float, figures.split())
    assert 0 < smallest <= min(mean, median) <= max(mean, median) <= largest


def test_profile_names_each_layer(tvmc):
    header, *rows, total = (line.split() for line in tvmc("run model.tar --profile").out.splitlines())
    assert header[:5] == ["layer", "time", "(us)", "share", "GOP/s"] and total[0] == "total"
    assert [row[0] for row in rows if row[3] != "-"] == ["body.0", "body.2"]
    assert sum(float(row[2].rstrip("%")) for row in rows) == pytest.approx(100, abs=0.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.pt2", "not a tar"),
        ("model.tar --device cuda", "Use --device cpu"),
        ("model.tar -i absent.npz", "No such file"),
        ("model.tar -i name.npz", "named 'arr_0'. The model takes 'x' float32[2, 9, 16]"),
        ("model.tar -i shape.npz", "shape [9, 16]"),
        ("model.tar -i dtype.npz", "dtype float64"),
        ("model.tar -i pickled.npz", "not a .npz file of numeric arrays"),
        ("model.tar -i cut.npz", "damaged"),
        ("model.tar -i model.pt2", "not a .npz file of numeric arrays"),
        ("model.tar -i y.npz", "would replace the input"),
    ],
)
def test_bad_input_gets_a_message_and_keeps_the_old_output(tvmc, source, arguments, message):
    x = source.x.numpy()
    np.savez("name.npz", x)
    for name, value in {
        "shape": x[0],
        "dtype": x.astype("float64") * 1e60,
        "pickled": x.astype(object),
    }.items():
        np.savez(f"{name}.npz", x=value)
    Path("cut.npz").write_bytes(Path("inputs.npz").read_bytes()[:500])
    Path("y.npz").write_text("old")
    printed = tvmc(f"run {arguments} -o y.npz", 4)
    assert printed.startswith("Error: ") and message in printed and printed.count("\n") == 1
    assert Path("y.npz").read_text() == "old"


def test_float64_inputs_and_no_calls_as_in_tvm_0_19(tvmc, source):
    np.savez("wide.npz", x=source.x.double().numpy())
    assert "mean" in tvmc("run model.tar -i wide.npz -o y.npz --number=0 --print-time").out
    source.check(np.load("y.npz")["output_0"])


def test_benchmark_side_by_side_and_against_the_source(tvmc):
    bridge.load("model.tar").save("copy.tar")
    quick = "--seconds 0.01 --warmup 0.01 --threads 1"
    first, second, source = json.loads(
        tvmc(f"benchmark model.tar copy.tar --against model.pt2 {quick} --json").out
    )
    assert [row["name"] for row in (first, second, source)] == ["model.tar", "copy.tar", "model.pt2"]
    for row in (first, second):
        assert row["ratio"] == source["median_ms"] / row["median_ms"] and row["difference"] < 0.01
        assert row["threads"] == 1 and row["load_ms"] > 0 and 0 < row["peak_memory_mib"] < 50
    header, row = tvmc(f"benchmark model.tar {quick}").out.splitlines()
    assert "p99 (ms)" in header and row.split()[:2] == ["model.tar", "1"]
    pair().save("pair.tar")
    assert "does not run in its own runtime" in tvmc("benchmark pair.tar --against model.pt2", 4)
