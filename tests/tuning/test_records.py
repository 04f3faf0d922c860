import dataclasses
import json
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bridge
from bridge.targets.spec import parse_target
from bridge.targets.tuning import records
from bridge.targets.tuning.apply import build_tuned, checked_tiling
from bridge.targets.tuning.records import CHOSEN, FAILED, PASSED_OVER, Record
from bridge.targets.tuning.space import key_of, space_for
from tests.harness import reference
from tests.tuning.models import HASWELL, X, chain, record_for, tasks_of

PINNED = Path(__file__).with_name("format-1.json")
TILING = {"rows": 3, "vectors": 1, "blocks": 5, "unroll": 3, "prefetch": True}

scalars = st.none() | st.booleans() | st.integers() | st.integers(-1, 9) | st.floats() | st.text(max_size=5)
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner), max_leaves=5
)
fields = st.dictionaries(st.text(max_size=5), st.integers() | st.booleans() | st.text(max_size=5), max_size=3)
sound = st.builds(
    Record,
    *(st.text(max_size=9), st.text(max_size=9), fields, st.none() | fields),
    *(
        st.sampled_from([CHOSEN, PASSED_OVER, FAILED]),
        st.integers(0, 64),
        st.none() | st.floats(0.01, 99),
        st.text(max_size=9),
    ),
)


def parse(data):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return records.parse(data, "records.json"), [str(each.message) for each in caught]


def compile_with(tmp_path, *given, target=HASWELL):
    (tmp_path / "records.json").write_bytes(b"".join(each.to_line() for each in given))
    compiled = bridge.compile(chain(), target, tuning_records=tmp_path / "records.json")
    np.testing.assert_array_equal(compiled(X), reference(chain(), X))
    return [each.kernel for each in compiled.manifest.launches]


def test_records_of_format_version_1_still_apply(capsys):
    """Users keep such files. If this fails, mend the code, and leave the file as it is."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        compiled = bridge.compile(chain(), HASWELL, tuning_records=PINNED)
    assert "cover 4 of 4 tunable layers; 3 of them" in capsys.readouterr().err
    assert ["3x8 tiles" in each.kernel for each in compiled.manifest.launches[:3]] == [True] * 3
    np.testing.assert_array_equal(compiled(X), reference(chain(), X))
    assert np.unique(compiled(X)).size > 10


@given(st.lists(sound, min_size=1, max_size=3), st.data())
def test_a_file_cut_anywhere_gives_its_whole_records(written, data):
    whole = b"".join(each.to_line() for each in written)
    assert parse(whole) == (written, [])
    end = data.draw(st.integers(0, len(whole)))
    count = whole[: end + 1].count(b"\n")
    found, said = parse(whole[:end])
    assert found == written[:count]
    assert len(said) == (end > len(b"".join(each.to_line() for each in found)))


@given(sound, sound, st.data())
def test_a_damaged_line_costs_only_itself(first, second, data):
    line = bytearray(second.to_line())
    line[data.draw(st.integers(0, len(line) - 2))] = data.draw(st.integers(0, 255))
    found, said = parse(first.to_line() + line + first.to_line())
    assert found[0] == found[-1] == first
    assert len(found) == 3 or "line 2" in said[0]


@settings(max_examples=300)
@given(st.sampled_from([*json.loads(PINNED.read_text().splitlines()[0]), "new"]), values)
def test_any_value_in_any_field_gives_a_record_or_our_error(name, value):
    line = json.dumps(json.loads(PINNED.read_text().splitlines()[0]) | {name: value}).encode()
    try:
        record = records.parse_line(line)
    except bridge.ArtifactError:
        assert name != "new"
    else:
        assert records.parse_line(record.to_line()) == record
        assert getattr(record, name, value) == value


@given(st.binary(min_size=1, max_size=200))
def test_other_bytes_are_no_records(data):
    try:
        assert parse(data)[0] == []
    except bridge.ArtifactError as error:
        assert "records.json" in str(error)


@pytest.mark.parametrize("target", [HASWELL, "cuda -arch=sm_90"])
def test_an_edited_tiling_is_sane_or_refused(target):
    space, task = space_for(parse_target(target)), tasks_of(chain(), target)[0]
    default = vars(space.default(task.shape))

    @given(st.dictionaries(st.sampled_from([*default, "new"]), values | st.integers(-2, 300), max_size=2))
    def check(edits):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            tiling = checked_tiling(space, task.shape, record_for(task, default | edits, target))
        assert len(caught) == (tiling is None)
        if tiling is not None:
            assert vars(tiling) == default | edits
            assert all(isinstance(each, bool) or 0 < each <= 256 for each in vars(tiling).values())

    check()


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ({"rows": 0}, "rows cannot be 0"),
        ({"blocks": 15}, "blocks cannot be 15"),
        ({"vectors": 2.0}, "vectors cannot be 2.0"),
        ({"rows": True}, "rows cannot be True"),
        ({"order": 1}, "no choice named 'order'"),
    ],
)
def test_an_unfit_tiling_gets_a_warning_and_the_default(tmp_path, capsys, edit, reason):
    with pytest.warns(UserWarning, match=reason):
        kernels = compile_with(tmp_path, record_for(tasks_of(chain())[0], TILING | edit))
    assert "cover 0 of 4" in capsys.readouterr().err
    assert "3x8" not in kernels[0]


def test_the_last_choice_holds_and_other_outcomes_do_not(tmp_path, capsys):
    first, last = tasks_of(chain())
    loser = record_for(first, TILING | {"rows": 2}, outcome=PASSED_OVER)
    small = record_for(last, {"rows": 1, "vectors": 1, "blocks": 1})
    kernels = compile_with(tmp_path, record_for(first, TILING), loser, small, record_for(last, None))
    assert "3x8" in kernels[0] and "1x8" not in kernels[-1]
    assert "cover 4 of 4 tunable layers; 3 of them" in capsys.readouterr().err


def test_records_for_another_target_get_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="for another target, 'llvm -mcpu=haswell'"):
        kernels = compile_with(
            tmp_path, record_for(tasks_of(chain())[0], TILING), target="llvm -mcpu=x86-64-v3"
        )
    assert "3x8" not in kernels[0]


def test_cuda_takes_records_with_no_card():
    target = "cuda -arch=sm_90"
    space, task = space_for(parse_target(target)), tasks_of(chain(), target)[0]
    record = record_for(task, vars(space.candidates(task.shape)[-1]), target)
    (plain, _), (tuned, coverage) = (
        build_tuned(chain(), parse_target(target), each) for each in ([], [record])
    )
    assert coverage.covered == coverage.changed == 3
    assert tuned.lowered.script() != plain.lowered.script()


def test_a_new_field_of_a_shape_changes_no_key():
    shape = tasks_of(chain())[0].shape
    later = dataclasses.make_dataclass("Later", [("extra", int, 1)], bases=(type(shape),), frozen=True)
    assert key_of(later(**vars(shape))) == key_of(shape) != key_of(later(**vars(shape), extra=2))


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "No such file"),
        (b'{"input": ["llvm", "dense"], "config": {}, "version": 0.2}\n', "AutoTVM"),
        (b'{"format": "tvm-qnn-bridge-tuning", "format_version": 2}\n', "format version 2"),
        (b"[" * 50000, "not valid JSON"),
    ],
    ids=["missing", "autotvm", "newer", "nested"],
)
def test_other_files_are_refused(tmp_path, content, reason):
    if content is not None:
        (tmp_path / "log").write_bytes(content)
    with pytest.raises(bridge.ArtifactError, match=reason):
        bridge.compile(chain(), tuning_records=tmp_path / "log")
