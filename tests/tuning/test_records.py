import json
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bridge
from bridge.compiler import build_model
from bridge.targets.spec import parse_target
from bridge.targets.tuning import records
from bridge.targets.tuning.apply import checked_tiling
from bridge.targets.tuning.records import CHOSEN, FAILED, PASSED_OVER, Record
from tests.harness import module, reference
from tests.tuning.models import HASWELL, X, chain, convolution, record_for, tasks_of

PINNED = Path(__file__).with_name("format-1.json")
VARIANT = {"algorithm": "dense", "microkernel": "int16_dot"}
TILING = {"rows": 3, "vectors": 1, "blocks": 5, "unroll": 3, "prefetch": True, **VARIANT}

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
        return records.parse(data, "records.json"), [str(warning.message) for warning in caught]


def compile_with(tmp_path, *given, target=HASWELL):
    (tmp_path / "records.json").write_bytes(b"".join(record.to_line() for record in given))
    compiled = bridge.compile(chain(), target, tuning_records=tmp_path / "records.json")
    np.testing.assert_array_equal(compiled(X), reference(chain(), X))
    return [launch.kernel for launch in compiled.manifest.launches]


def test_records_of_format_version_1_still_apply(capsys):
    """Users keep such files. If this fails, mend the code, and leave the file as it is."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        compiled = bridge.compile(chain(), HASWELL, tuning_records=PINNED)
    assert "cover 4 of 4 tunable layers; 3 of them" in capsys.readouterr().err
    assert ["3x8 tiles" in launch.kernel for launch in compiled.manifest.launches[:3]] == [True] * 3
    np.testing.assert_array_equal(compiled(X), reference(chain(), X))
    assert np.unique(compiled(X)).size > 10


@given(st.lists(sound, min_size=1, max_size=3), st.data())
def test_a_file_cut_anywhere_gives_its_whole_records(written, data):
    whole = b"".join(record.to_line() for record in written)
    assert parse(whole) == (written, [])
    end = data.draw(st.integers(0, len(whole)))
    count = whole[: end + 1].count(b"\n")
    found, said = parse(whole[:end])
    assert found == written[:count]
    assert len(said) == (end > len(b"".join(record.to_line() for record in found)))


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
    task = tasks_of(chain(), target)[0]
    default = vars(task.space.default)

    @given(st.dictionaries(st.sampled_from([*default, "new"]), values | st.integers(-2, 300), max_size=2))
    def check(edits):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            tiling = checked_tiling(task.space, record_for(task, default | edits, target))
        assert len(caught) == (tiling is None)
        if tiling is not None:
            assert vars(tiling) == default | edits
            assert all(isinstance(value, bool | str) or 0 < value <= 256 for value in vars(tiling).values())

    check()


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ({"rows": 0}, "rows cannot be 0"),
        ({"blocks": 15}, "blocks cannot be 15"),
        ({"vectors": 2.0}, "vectors cannot be 2.0"),
        ({"rows": True}, "rows cannot be True"),
        ({"algorithm": "winograd"}, "algorithm cannot be 'winograd' here"),
        ({"microkernel": "byte_dot"}, "microkernel cannot be 'byte_dot' here"),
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
    small = record_for(last, {"rows": 1, "vectors": 1, "blocks": 1, **VARIANT})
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
    task = tasks_of(chain(), target)[0]
    record = record_for(task, vars(task.candidates()[-1]), target)
    said = []
    plain, tuned = (
        build_model(chain(), [parse_target(target)], given, said.append)[0] for given in ([], [record])
    )
    assert "cover 3 of 3 tunable layers; 3 of them" in said[1]
    assert tuned.lowered.script() != plain.lowered.script()


def test_the_key_is_the_op_and_its_logical_shapes():
    """Users' files hold these fields. If this fails, mend the code."""
    assert record_for(tasks_of(chain())[0], None).shape == {
        "dtypes": ["uint8", "int8"],
        "batches": 1,
        "m": 40,
        "n": 64,
        "k": 64,
        "has_weights": True,
    }
    assert record_for(tasks_of(module(*convolution(13, 5, 40, 2)))[0], None).shape == {
        "dtypes": ["uint8", "int8"],
        "batches": 1,
        "image": [13, 13],
        "in_channels": 5,
        "out_channels": 40,
        "groups": 1,
        "window": {"kernel": [3, 3], "strides": [2, 2], "padding": [1, 1, 1, 1], "dilation": [1, 1]},
    }


@pytest.mark.parametrize("version", [1, 2])
def test_records_outlive_recalibration(tmp_path, capsys, version):
    """With no VNNI, the zero point decides the default microkernel."""
    before, after = chain(), chain(zero_point=60)
    assert tasks_of(before)[0].space.default.microkernel != tasks_of(after)[0].space.default.microkernel
    (tmp_path / "records.json").write_bytes(record_for(tasks_of(before)[0], TILING).to_line())
    compiled = bridge.compile(
        after, HASWELL, tuning_records=PINNED if version == 1 else tmp_path / "records.json"
    )
    assert "3 of them get" in capsys.readouterr().err
    assert "int16, 3x8 tiles" in compiled.manifest.launches[0].kernel
    np.testing.assert_array_equal(compiled(X), reference(after, X))


def test_a_newer_record_overrides_one_of_version_1(tmp_path):
    kernels = compile_with(
        tmp_path, record_for(tasks_of(chain())[0], TILING | {"rows": 2}), *records.read(PINNED)
    )
    assert "2x8" in kernels[0]


def test_a_record_of_version_1_is_written_back_as_it_was():
    assert b"".join(record.to_line() for record in records.read(PINNED)) == PINNED.read_bytes()


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "No such file"),
        (b'{"input": ["llvm", "dense"], "config": {}, "version": 0.2}\n', "AutoTVM"),
        (b'{"format": "tvm-qnn-bridge-tuning", "format_version": 3}\n', "format version 3"),
        (b"[" * 50000, "not valid JSON"),
    ],
    ids=["missing", "autotvm", "newer", "nested"],
)
def test_other_files_are_refused(tmp_path, content, reason):
    if content is not None:
        (tmp_path / "log").write_bytes(content)
    with pytest.raises(bridge.ArtifactError, match=reason):
        bridge.compile(chain(), tuning_records=tmp_path / "log")


@pytest.mark.filterwarnings("error::UserWarning")
def test_each_target_of_a_list_takes_its_own_records():
    tuned, untuned, said = "llvm -mcpu=haswell", "llvm -mcpu=cascadelake", []
    task = tasks_of(chain(), tuned)[0]
    record = record_for(task, vars(task.candidates()[-1]), tuned)
    build_model(chain(), [parse_target(tuned), parse_target(untuned)], [record], said.append)
    assert [line.partition(" of ")[0] for line in said] == [
        f"{untuned}: Tuning records cover 0",
        f"{tuned}: Tuning records cover 3",
    ]
