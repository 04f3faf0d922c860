"""What is compiled, what stays in PyTorch, and that the whole keeps PyTorch's meaning."""

import pytest
import torch
from torch import nn

import bridge
from tests.dynamo.models import Around, Layer, assert_same, check, compiled
from tests.pytorch import flows


def test_a_pt2e_network_is_one_part(seen):
    x = torch.randn(2, 3, 9, 9).contiguous(memory_format=torch.channels_last)
    model = flows.pt2e(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 5, 1)).eval(), (x,))
    check(compiled(model), model, x, tolerance=5e-3)
    assert (len(seen.runs), seen.stayed) == (1, "")
    assert sum(op.startswith("qnn.") and ("conv" in op or "dense" in op) for op in seen.ops) == 2


def test_a_refused_op_stays_between_two_parts(seen):
    model = Around(lambda m, x: m.b(m.a(x).abs().add(1).lgamma()))
    fast = compiled(model)
    for _ in range(2):
        check(fast, model, torch.randn(4, 8))
    assert (seen.compiled, seen.ops.count("qnn.dense")) == (2, 4)
    [line] = seen.lines("in PyTorch")
    assert line.startswith("lgamma (test_partition.py:") and "no converter" in line


@pytest.mark.parametrize("captures", [False, True])
def test_sizes_that_depend_on_values(captures, seen):
    def detect(m, x):
        y = m.a(x)
        kept = y[y[:, 0] > 0]
        return m.b(kept).reshape(kept.shape[0] * 2, 4) + 1

    model = Around(detect)
    model.a.bias.zero_()
    fast = compiled(model, fullgraph=captures)
    for x in (torch.zeros(30, 8), torch.randn(30, 8), torch.randn(30, 8), torch.zeros(30, 8)):
        check(fast, model, x)
    assert seen.ops.count("qnn.dense") >= 6
    assert not captures or (seen.compiled == 2 and "known only when it runs" in seen.stayed)


def test_a_float_model_stays_whole(seen):
    model = nn.Linear(8, 8)
    check(compiled(model), model, torch.randn(4, 8))
    assert not seen.runs and "nothing in it is quantized" in seen.stayed


@pytest.mark.parametrize("flow", [flows.eager, flows.fx, flows.reference, flows.dynamic])
def test_legacy_flows_run_in_pytorch(flow, seen):
    x = torch.randn(4, 8)
    model = flow(nn.Sequential(nn.Linear(8, 8), nn.ReLU()), (x,))
    assert torch.equal(compiled(model)(x), model(x))
    assert not seen.runs


def writes_its_input(m, x, _):
    before = m.a(x)
    x[:, :4].mul_(2)
    return before, m.b(x), x


def writes_one_input_and_reads_another(m, x, y):
    x.add_(m.a(x))
    return m.b(y)


def writes_its_own_tensors(m, x, _):
    y = m.a(x)
    row = y[1]
    y.relu_()
    y[:, 2] = 5
    return y, row, m.b(y).t()


def writes_a_copy_of_a_strided_input(m, x, _):
    copy = x.contiguous()
    copy += 1
    return m.a(copy) + x


def writes_after_a_refused_op(m, x, _):
    y = m.a(x)
    z = y.abs().add(1).lgamma()
    y += 1
    return m.b(y) + z, y


def returns_aliases(m, x, _):
    y = m.a(x)
    return y, y.view(-1), y.detach(), y.float(), y.clone(), x[0], m.a.bias, y.t() + 1


def reshapes_in_place(m, x, _):
    y = m.a(x)
    z = m.b(y)
    return y.unsqueeze_(0).transpose_(1, 2), z


@pytest.mark.parametrize(
    "function",
    [
        writes_its_input,
        writes_one_input_and_reads_another,
        writes_its_own_tensors,
        writes_a_copy_of_a_strided_input,
        writes_after_a_refused_op,
        returns_aliases,
        reshapes_in_place,
    ],
)
def test_writes_and_aliases(function, seen):
    def observe(run, memory, overlap):
        inputs = memory[:4, :8], memory[2:6, :8] if overlap else memory[4:, :8].clone().repeat(1, 2)[:, :8]
        tensors = [*inputs, model.a.bias, *torch.utils._pytree.tree_leaves(run(*inputs))]
        storages = [x.untyped_storage().data_ptr() for x in tensors]
        return tensors, [storages.index(each) for each in storages]

    model = Around(function)
    fast = compiled(model)
    for overlap in (False, True):
        memory = torch.randn(8, 16)
        assert_same(observe(fast, memory.clone(), overlap), observe(model, memory.clone(), overlap))
    assert "qnn.dense" in seen.ops


def test_a_buffer_that_the_model_writes(seen):
    def accumulate(m, x):
        m.total += m.a(x)
        return m.b(m.total)

    model, x = Around(accumulate), torch.randn(4, 8)
    model.register_buffer("total", torch.zeros(4, 8))
    expected = [model(x) for _ in range(3)]
    model.total.zero_()
    fast = compiled(model)
    assert_same([fast(x) for _ in range(3)], expected)
    assert (seen.compiled, len(seen.runs)) == (2, 6)


def test_random_numbers_are_pytorchs(seen):
    model, x = Around(lambda m, x: (nn.functional.dropout(m.a(x)), torch.rand(3))), torch.randn(4, 8)
    results = []
    for run in (model, compiled(model)):
        torch.manual_seed(1)
        results.append([run(x), run(x)])
    assert_same(*results)
    assert len(seen.runs) == 2 and "random" in seen.stayed


def test_constants_and_control_flow(seen):
    def branch(m, x):
        y = m.a(x * torch.tensor([1.0, 2, 3, 4, 4, 3, 2, 1]))
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (y,))

    model, x = Around(branch), torch.rand(4, 8)
    fast = compiled(model)
    for sign in (1, -1):
        y = model.a(sign * x * torch.tensor([1.0, 2, 3, 4, 4, 3, 2, 1]))
        assert_same(fast(sign * x), y.sin() if sign > 0 else y.cos())
    assert len(seen.runs) == 2


def test_complex_numbers_stay(seen):
    model = Around(lambda m, x: torch.fft.fft(m.a(x)).abs())
    check(compiled(model), model, torch.randn(4, 8))
    assert len(seen.runs) == 1 and "abs (test_partition.py" in seen.stayed


def test_a_torch_func_transform_stays_whole(seen):
    model = Around(lambda m, x: torch.vmap(torch.sin)(m.a(x)))
    check(compiled(model), model, torch.randn(4, 8))
    assert not seen.runs and "torch.func" in seen.stayed


def test_autocast_stays(seen):
    model = Layer()
    with torch.autocast("cpu"):
        check(compiled(model), model, torch.randn(4, 8))
    assert not seen.runs and "autocast" in seen.stayed


def test_a_bad_index_raises_pytorchs_error_and_changes_nothing(seen):
    model = Around(lambda m, table, ids: m.a(nn.functional.embedding(ids, table)))
    fast, table = compiled(model), torch.randn(5, 8)
    for _ in range(2):
        with pytest.raises(IndexError):
            fast(table, torch.tensor([1, 5]))
        check(fast, model, table, torch.tensor([1, 4]))
    assert len(seen.runs) == 2


def test_a_bug_in_the_compiler_is_raised(monkeypatch):
    monkeypatch.setattr("bridge.frontend.pytorch.to_relax", lambda _: 1 / 0)
    with pytest.raises(bridge.UnsupportedModelError, match="This is a bug"):
        compiled(Layer())(torch.randn(4, 8))


@pytest.mark.parametrize(("dynamic", "compilations"), [(None, 2), (True, 1)])
def test_sizes_are_open_axes(dynamic, compilations, seen):
    def mix(m, x):
        y = m.a(x.flatten(0, 1)).view(*x.shape)
        return nn.functional.layer_norm(y + torch.arange(y.size(1))[:, None], [8], eps=m.eps) * m.gain

    model = Around(mix)
    model.eps, model.gain = 1e-3, 1.5
    fast = compiled(model, dynamic=dynamic)
    for shape in [(2, 3), (4, 5), (3, 17), (9, 2)]:
        check(fast, model, torch.randn(*shape, 8))
    assert (seen.compiled, len(seen.runs), seen.stayed) == (compilations, 4, "")
    model.gain = 2.5
    check(fast, model, torch.randn(2, 3, 8))


def test_a_part_gets_sizes_that_are_no_axis_of_its_inputs(seen):
    model = Around(lambda m, x: m.a(x.flatten(0, 1).lgamma()).view(*x.shape).sum(1))
    fast = compiled(model, dynamic=True)
    for shape in [(2, 3), (4, 5)]:
        check(fast, model, torch.rand(*shape, 8) + 0.1)
    assert (seen.compiled, len(seen.runs)) == (1, 2)


def test_numbers_that_vary_cause_no_compilation(seen):
    model = Around(lambda m, x, gain, shift: m.a(x) * gain + shift)
    fast = compiled(model, dynamic=True)
    for gain, shift in [(1.5, 3), (2.5, -7), (0.3, 10**12)]:
        check(fast, model, torch.randn(4, 8), gain, shift)
    assert (seen.compiled, len(seen.runs)) == (1, 3)
    assert "a number that varies" in seen.stayed
