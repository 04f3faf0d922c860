import contextlib
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bridge import InputError
from bridge.cli.shapes import parse_shapes

TWO = {"a": ((1, 900, 256), None), "b": ((8,), None)}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a:[1,900,256] b:[8]", TWO),
        (" a : [1, 900, 256] ,b:(8,)\n", TWO),
        ("a:(1,\u00a0900,256);\tb:[8];", TWO),
        ("ids:[1,8]:int64 mask:[]:bool", {"ids": ((1, 8), "int64"), "mask": ((), "bool")}),
        ("a:[?,3] b:[ -1 , ?]", {"a": ((None, 3), None), "b": ((None, None), None)}),
        ("tower/input.1:0:[2]", {"tower/input.1:0": ((2,), None)}),
        ("entrée-1:[2] my input:[3]", {"entrée-1": ((2,), None), "my input": ((3,), None)}),
        ("'a[0], b':[2] \"int8 x\":[3]", {"a[0], b": ((2,), None), "int8 x": ((3,), None)}),
    ],
)
def test_shapes_as_people_type_them(text, expected):
    found = parse_shapes(text)
    assert found == expected and list(found) == list(expected)


@pytest.mark.parametrize(
    "text",
    [
        *("", "x", "[1,2]", "x[1,2]", "x=[1,2]", "x:1,2", "x:1x3x224", "x:[1,2", "x:[1,2)", "x:[[1,2]]"),
        *("x:[1 2]", "x:[1,,2]", "x:[,]", "x:[00]", "x:[-2,3]", "x:[??,3]", "x:[1.5]", "x:[1,000]", "x:[٣]"),
        *("x:[1] x:[1]", "x:[1] junk", "x:[1]y:[2]", "x:[1]:float", "x:[1]:int64y:[2]", "x:[65536,65536]"),
        *("x:1 y:[2]", "x:1,2 y:[3]", "x:[1] int64 y:[2]", "x:[1] :int65:[2]", "x,y:[2]", "“x:[1]”"),
    ],
)
def test_nothing_is_half_read(text):
    with pytest.raises(InputError, match="--input-shapes"):
        parse_shapes(text)


DECLARED = st.dictionaries(
    st.from_regex(r"[a-zé_][a-zé0-9_./-]{0,4}(:0| [a-z]{1,3})?", fullmatch=True),
    st.tuples(st.lists(st.integers(1, 200), max_size=4).map(tuple), st.sampled_from([None, "int64", "bool"])),
    min_size=1,
    max_size=3,
)


@given(DECLARED, st.sampled_from([" ", ",", ", ", "; ", "\n"]), st.sampled_from([list, tuple]))
def test_what_is_written_is_read(declared, separator, brackets):
    entries = (
        f"{name}:{brackets(shape)}{f':{dtype}' if dtype else ''}" for name, (shape, dtype) in declared.items()
    )
    assert parse_shapes(separator.join(entries)) == declared


@settings(max_examples=500)
@given(st.lists(st.sampled_from(["x:[1,2]", " y:(3)", ":int8", *"xy:[](), ;-'12"]), max_size=6).map("".join))
def test_any_text_is_refused_or_read_whole(text):
    with contextlib.suppress(InputError):
        read = "".join(f"{name}{shape}{dtype or ''}" for name, (shape, dtype) in parse_shapes(text).items())
        assert re.findall(r"[\w-]", read) == re.findall(r"[\w-]", text)
