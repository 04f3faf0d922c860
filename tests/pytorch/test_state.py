"""Where a task takes no state, it is refused, and what only looks like it is not."""

import collections
import copy
import functools
import itertools
import time
import types

import numpy as np
import pytest
import torch
from torch import nn

import bridge
from tests.pytorch import flows
from tests.pytorch.capturing import X, after_a_layer, assert_stands_for_every_call, refusal

CALLS = 0


def starts_as_none(m, y):
    m.s = y if m.s is None else m.s + y
    return m.s


def returns_the_last(m, y):
    last, m.s = m.s, y
    return last


def in_a_tuple(m, y):
    m.s = (m.s[1], y)
    return m.s[0] + y


def in_a_dict(m, y):
    m.s["h"] = m.s.get("h", 0) + y
    return m.s["h"]


def appended(m, y):
    m.s.append(y)
    return torch.stack(list(m.s)).mean(0)


def late_in_a_list(m, y):
    m.s.append(1)
    return y * 2 if len(m.s) > 50 else y


def counted(m, y):
    m.s += 1
    return y * m.s


def counted_rarely(m, y):
    m.s += 1
    return -y if m.s % 100 == 0 else y


def counted_without_a_branch(m, y):
    m.s = m.s + 1
    return y * (m.s // 100)


def counted_in_an_array(m, y):
    m.s[0] += 1
    return y * float(m.s[0] > 100)


def counted_through_numpy(m, y):
    m.s.numpy()[0] += 1
    return y * m.s[:1]


def in_an_object(m, y):
    m.s.h = m.s.h + y
    return m.s.h


def under_keys_that_hash_alike(m, y):
    m.s[-1][0] += 1
    return y * (m.s[-1][0] > 100)


def toggled(m, y):
    m.s = not m.s
    return y if m.s else -y


def only_the_first_time(m, y):
    if m.s is None:
        m.s = y.mean()
    return y - m.s


def shifted(m, y):
    m.s[1:] = m.s[:1].clone()
    m.s[:1] = y[:1]
    return m.s + y


def data_replaced(m, y):
    m.s.data = m.s + y
    return m.s * 1


def delayed(m, y):
    m.s.append(y)
    return y + m.s[0]


def delayed_by_name(m, y):
    m.s.a, m.s.b, m.s.c, m.s.d, m.s.e = m.s.b, m.s.c, m.s.d, m.s.e, y
    return y + m.s.a


def rotated(m, y):
    m.s.rotate(1)
    return y * m.s[0]


def counted_beside_an_output(m, y):
    m.s[0] += 1
    m.s[1] = y[0]
    return y * (m.s[0] > 50)


class Slotted:
    __slots__ = ("h",)

    def __init__(self):
        self.h = 0

    def __eq__(self, other):
        return self.h == other.h


FOR_SESSIONS = [
    (starts_as_none, None),
    (returns_the_last, torch.zeros(2, 4)),
    (in_a_tuple, (0, 0)),
    (in_a_dict, {}),
    (appended, collections.deque(maxlen=3)),
    (counted, 0),
    (counted, torch.zeros(())),
    (counted_rarely, 0),
    (counted_without_a_branch, torch.zeros(())),
    (in_an_object, types.SimpleNamespace(h=0)),
    (in_an_object, Slotted()),
    (delayed_by_name, types.SimpleNamespace(**{name: torch.zeros(()) for name in "abcde"})),
    (counted_beside_an_output, torch.zeros(2, 4)),
    (under_keys_that_hash_alike, {-1: [0], -2: [0]}),
    (only_the_first_time, None),
    (shifted, torch.zeros(2, 4)),
    (data_replaced, torch.zeros(2, 4)),
]
FOR_NOTHING = [
    (appended, []),
    (late_in_a_list, []),
    (counted_without_a_branch, 0.0),
    (counted_in_an_array, np.zeros(2)),
    (counted_in_an_array, bytearray(2)),
    (counted_in_an_array, torch.zeros(2**19)),
    (counted_through_numpy, torch.zeros(2**19)),
    (delayed, collections.deque([torch.zeros(()) for _ in range(30)], 30)),
    (rotated, collections.deque([2, *[1] * 30])),
    (counted_in_an_array, np.array([0, None])),
    (toggled, False),
]


@pytest.mark.parametrize(("forward", "initial"), FOR_SESSIONS + FOR_NOTHING)
def test_state_is_refused_by_name_and_left_as_it_was(forward, initial):
    model = after_a_layer(forward, s=copy.deepcopy(initial))
    held, text = model.culprit.s, refusal(model)
    assert "keeps state" in text and "self.culprit.s" in text
    assert text.splitlines()[1].split()[0] == "culprit" or forward is returns_the_last
    assert "test_state.py:" in text or forward is returns_the_last
    assert model.culprit.s is held
    assert (held == initial).all() if hasattr(initial, "shape") else held == initial


def test_state_outside_the_modules():
    seen, count, ids = [], 0, itertools.count()
    steps, rng = (n for n in range(9)), np.random.default_rng(0)

    def with_nonlocal(_, y):
        nonlocal count
        count += 1
        return y * (count > 7)

    def with_global(_, y):
        global CALLS
        CALLS += 1
        return y * (CALLS > 7)

    def with_default(_, y, memory=[]):  # noqa: B006
        memory.append(y)
        return sum(memory)

    class Shared:
        total = 0

    def with_class(_, y):
        Shared.total = Shared.total + y
        return Shared.total

    for name, forward in {
        "seen": lambda _, y: seen.append(y) or sum(seen),
        "count": with_nonlocal,
        "CALLS": with_global,
        "__defaults__": with_default,
        "Shared.total": with_class,
        "ids": lambda _, y: y * (next(ids) > 7),
        "steps": lambda _, y: y * next(steps),
        "rng": lambda _, y: y * (rng.random() < 0.999),
    }.items():
        text = refusal(after_a_layer(forward))
        assert "keeps state" in text and name in text and "test_state.py:" in text
    assert (seen, count, CALLS, with_default.__defaults__, Shared.total) == ([], 0, 0, ([],), 0)
    assert (next(ids), next(steps), rng.random()) == (0, 0, np.random.default_rng(0).random())


def test_a_delay_line_of_closures_whose_variables_share_a_name():
    def stage():
        held = 0

        def shift(value):
            nonlocal held
            earlier, held = held, value
            return earlier

        return shift

    def forward(m, y):
        return y * functools.reduce(lambda flag, shift: shift(flag), m.s, 1)

    text = refusal(after_a_layer(forward, s=[stage() for _ in range(6)]))
    assert "keeps state" in text and "held" in text


def test_state_that_nothing_leads_to():
    memory = functools.cache(dict)

    def forward(_, y):
        memory()["h"] = memory().get("h", 0) + y
        return memory()["h"]

    assert "culprit" in refusal(after_a_layer(forward))


class Step(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.fc, self.function = nn.Linear(4, 4), function

    def forward(self, x, s):
        return self.function(types.SimpleNamespace(s=s), self.fc(x))


@pytest.mark.parametrize(
    ("forward", "given"),
    [
        (appended, []),
        (appended, [torch.ones(2, 4)]),
        (in_a_dict, {}),
        (in_a_dict, {"other": torch.ones(1)}),
        (in_an_object, types.SimpleNamespace(h=1)),
    ],
)
def test_state_in_an_argument(forward, given):
    before = repr(given)
    assert "keeps state" in refusal(flows.dynamic(Step(forward)), (X, given))
    assert repr(given) == before


def test_an_input_that_is_replaced_in_its_dict_must_be_passed_flat():
    model, given = flows.dynamic(Step(in_a_dict)), {"h": torch.ones(2, 4)}
    with pytest.warns(UserWarning, match="writes to its argument 's'"):
        compiled = bridge.compile(bridge.from_pytorch_quantized(model, (X, given)))
    with pytest.raises(bridge.InputError, match=r"writes to its argument s.*s_h"):
        compiled(X, given)
    torch.testing.assert_close(compiled(X, given["h"]), model(X, given))


def statistics(m, y):
    m.s["calls"] += 1
    m.s["total"] = m.s["total"] + y.sum()
    m.s["log"].append(f"call {m.s['calls']:4d}: {y.max():.2f} at {time.time()}")
    m.s["steps"].add_(1)
    return y


def cached(m, y):
    if m.s is None:
        m.s = torch.arange(y.shape[-1]).sin(), m.weights.dequantize()
    return (y + m.s[0]) @ m.s[1]


def collected(m, y):
    m.s.clear()
    m.s.extend([y, y.sin()])
    return torch.cat(m.s)


def output_buffer(m, y):
    return torch.add(y, 1, out=m.s)


def filled_by_rows(m, y):
    m.s[0] = y[1]
    m.s[1, :2] = m.s[0, 2:] * 2
    m.s[1, 2:] = y[0, :2]
    return m.s * 1


def padded(m, y):
    m.s[:, 1:5] = y
    return m.s.cumsum(1)


def in_turns(m, y):
    m.s.reverse()
    return m.s[0].copy_(y) * 2


def accumulated(m, y):
    m.s.zero_()
    m.s += y
    return m.s


def layer_drop(m, y):
    chance = np.random.random()
    return y.sin() if not m.training or chance > 0.1 else y


def seeded(_, y):
    np.random.seed(3)
    return y[:, np.random.permutation(4)]


def changed_by_numpy(_, y):
    array = np.ones(4, "float32")
    gain = torch.from_numpy(array)
    y = y * gain
    array += 1
    return y + gain


@pytest.mark.parametrize(
    ("forward", "initial"),
    [
        (statistics, {"calls": 0, "total": 0, "log": [], "steps": torch.zeros(())}),
        (cached, None),
        (collected, []),
        (output_buffer, torch.zeros(2, 4)),
        (filled_by_rows, torch.zeros(2, 4)),
        (padded, torch.ones(2, 6)),
        (in_turns, [torch.zeros(2, 4), torch.zeros(2, 4)]),
        (accumulated, torch.ones(2, 4)),
        (layer_drop, None),
        (seeded, None),
        (changed_by_numpy, None),
        (lambda _, y: y if y.data_ptr() == y.view(-1).data_ptr() else -y, None),
        (lambda _, y: y + torch.empty(2**16)[:4].nan_to_num() * 0, None),
    ],
)
def test_what_only_looks_like_state_is_right(forward, initial):
    weights = torch.quantize_per_tensor(torch.randn(4, 4), 0.02, 0, torch.qint8)
    model = after_a_layer(forward, s=initial, weights=weights)
    before = repr(initial)
    assert_stands_for_every_call(model, copy.deepcopy(model))
    assert repr(model.culprit.s) == before


class Growing(nn.Module):
    seen: list[torch.Tensor]

    def __init__(self):
        super().__init__()
        self.seen = [torch.zeros(2, 4)]

    def forward(self, x):
        self.seen.append(x)
        return torch.stack(self.seen).sum(0)


class Summing(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = torch.zeros(2, 4)

    def forward(self, x):
        return self.seen.add_(x) * 1


@pytest.mark.parametrize("layer", [Growing, Summing])
def test_state_in_a_script(layer):
    script = flows.script_function("script")(flows.dynamic(nn.Sequential(nn.Linear(4, 4), layer())).train())
    assert "keeps state" in refusal(script)
    inner = getattr(script, "1")
    assert script.training and inner.training and str(inner.seen) == str(layer().seen)
