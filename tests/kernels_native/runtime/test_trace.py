"""What a trace repeats, and what it refuses to."""

import weakref

import pytest
import torch

from comfy_halo.kernels_native.runtime import TraceInputs, call_live, record_trace

CPU = torch.device("cpu")
ELSEWHERE = torch.ones(4)


def inputs_of(*tensors):
    inputs = TraceInputs()
    return inputs, [inputs.layout(each) for each in tensors]


def test_views_and_results_move_with_their_bases():
    def work(x, room):
        halves = room[64:].view(torch.float32).view(2, 4)
        torch.mul(x[:2], x[2:].flip(0), out=halves)
        x[1] += halves.sum(0)

    def operands(skip):
        return torch.randn(skip + 4, 4)[skip:], torch.empty(96, dtype=torch.uint8)

    first, second = operands(0), operands(3)
    (recorded, form), (given, other_form) = inputs_of(*first), inputs_of(*second)
    trace = record_trace(lambda: work(*first), recorded, ())
    due = [each.clone() for each in second]
    work(*due)
    trace.play(given, (), CPU)
    assert form == other_form and torch.equal(second[0], due[0])


def test_tensors_that_share_memory_otherwise_have_another_form():
    x, y = torch.zeros(2, 3, 4).unbind()
    pairs = (x[0], x[1]), (x[0], x[2]), (x[0], x[1].clone()), (y[0], y[1])
    forms = [inputs_of(*pair)[1] for pair in pairs]
    assert len({*map(tuple, forms)}) == 3 and forms[0] == forms[3]


@pytest.mark.parametrize("work", [lambda x: x.add_(ELSEWHERE), lambda x: x.add_(x[0].item() + 1)])
def test_work_that_depends_on_more_than_layouts_is_done_but_not_traced(work):
    x = torch.zeros(4)
    assert record_trace(lambda: work(x), inputs_of(x)[0], ()) is None
    assert x.tolist() == [1] * 4


LIVE = {
    "in place": lambda x: x.mul_(2),
    "anew": lambda x: x * 2,
    "transposed": lambda x: (x * 2).T.contiguous().T,
}


@pytest.mark.parametrize("now", LIVE.values(), ids=LIVE)
@pytest.mark.parametrize("then", LIVE.values(), ids=LIVE)
def test_a_live_function_may_put_its_result_elsewhere(then, now):
    x, out = torch.randn(2, 3, 4)
    inputs, due = inputs_of(x, out)[0], x * 4 + 1
    trace = record_trace(lambda: torch.add(call_live(then, x), 1, out=out), inputs, (then,))
    x.copy_((due - 1) / 2)
    trace.play(inputs, (now,), CPU)
    assert torch.allclose(out, due)


def test_a_result_is_freed_after_its_last_use():
    x, made = torch.zeros(4), []

    def make():
        assert not any(each() for each in made)
        made.append(weakref.ref(result := torch.ones(4)))
        return result

    def work():
        for _ in range(2):
            x.add_(call_live(make))

    inputs = inputs_of(x)[0]
    record_trace(work, inputs, (make,)).play(inputs, (make,), CPU)
    assert x.tolist() == [4] * 4
