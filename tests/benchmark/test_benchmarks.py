import json
from xml.etree import ElementTree

import pytest

from benchmarks import chart
from benchmarks.__main__ import main
from benchmarks.contest import Contest, WrongAnswerError
from bridge.runtime import timing


def test_a_run_reports_the_ratio_to_the_fastest_peer_and_draws_it(tmp_path, capsys):
    results = tmp_path / "results.json"
    flags = ["--threads", "1", "--peers", "torch-fp32", "torch-int8", "--seconds", "0.01"]
    assert main(["linear3d", *flags, "--json", str(results)]) == 0
    report = json.loads(results.read_text())
    [row] = report["rows"]
    times = row["median_ms"]
    assert row["ratio"] == min(times["torch-fp32"], times["torch-int8"]) / times["ours"]
    assert report["geometric_mean"] == {"1": pytest.approx(row["ratio"])}
    assert f"{row['ratio']:.2f}" in capsys.readouterr().out
    words = "".join(ElementTree.fromstring(chart.draw(report)).itertext())
    assert "linear3d" in words and f"{row['ratio']:.2f} ({row['fastest_peer']})" in words


def test_a_wrong_output_is_not_timed(tmp_path):
    contest = Contest("linear3d", "fx", "llvm", 1, tmp_path)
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
