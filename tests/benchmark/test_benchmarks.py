import json
from xml.etree import ElementTree

import pytest

from benchmarks import chart
from benchmarks.__main__ import main, worst_rows
from benchmarks.contest import Contest, WrongAnswerError
from benchmarks.sources import Sources
from bridge.runtime import timing


def test_a_run_reports_the_ratio_to_the_fastest_peer_and_draws_it(tmp_path, capsys):
    results = tmp_path / "results.json"
    flags = ["--threads", "1", "--peers", "torch-fp32", "torch-int8", "--flows", "fx", "--seconds", "0.01"]
    assert main(["linear3d", *flags, "--json", str(results)]) == 0
    report = json.loads(results.read_text())
    [row] = report["rows"]
    times = row["median_ms"]
    assert row["ratio"] == min(times["torch-fp32"], times["torch-int8"]) / times["ours"]
    assert report["geometric_mean"] == {"own": {"1": pytest.approx(row["ratio"])}}
    assert f"{row['ratio']:.2f}" in capsys.readouterr().out
    words = "".join(ElementTree.fromstring(chart.draw(report)).itertext())
    assert "linear3d" in words and f"{row['ratio']:.2f} ({row['fastest_peer']}, fx)" in words


def test_an_onnx_file_is_timed_in_both_engines_with_their_errors(tmp_path):
    row = Contest(Sources("linear3d", 1, tmp_path), "static", "llvm").run(
        ["torch-int8", "onnxruntime"], 1, 0.01
    )
    assert list(row["median_ms"]) == list(row["error"]) == ["ours", "onnxruntime"]
    assert row["error"]["ours"] == pytest.approx(row["source_error"], rel=0.01) and row["share_by_tvm"] == 0


def test_a_workload_counts_with_its_worst_flow():
    cases = [("a", 1, 2.0), ("a", 1, 1.1), ("a", 2, 3.0), ("a", 2, None), ("b", 1, 0.9)]
    rows = [{"workload": name, "threads": threads, "ratio": ratio} for name, threads, ratio in cases]
    assert [row["ratio"] for row in worst_rows(rows)] == [1.1, 3.0, 0.9]


def test_a_wrong_output_is_not_timed(tmp_path):
    contest = Contest(Sources("linear3d", 1, tmp_path), "fx", "llvm")
    contest.feed = {name: value * 1.1 for name, value in contest.feed.items()}
    with pytest.raises(WrongAnswerError, match="from float"):
        contest.run([], 1, 0.01)


def test_calls_take_turns_with_a_wait_before_each(monkeypatch):
    log = []
    monkeypatch.setattr(timing, "wait_for_idle_threads", lambda: log.append(" "))
    timing.interleave([lambda: log.append("a"), lambda: log.append("b")], seconds=1e-4, warmup=0)
    warmup, *turns = "".join(log).split()
    assert warmup == "aabb"
    assert [set(turn) for turn in turns] == [{"a"}, {"b"}] * 5


def test_percentiles():
    found = timing.Timing.of([number / 1000 for number in range(101, 0, -1)])
    assert (found.median_ms, found.p90_ms, found.p99_ms) == pytest.approx((51, 91, 100))
