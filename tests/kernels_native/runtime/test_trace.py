"""What a trace repeats, and what it refuses to."""

import weakref

import pytest
import torch

from comfy_halo.kernels_native.runtime import record_trace

CPU = torch.device("cpu")
ELSEWHERE = torch.ones(4)


def addresses(buffers):
    return {number: each.data_ptr() for number, each in enumerate(buffers)}


def recorded(work, *buffers):
    extents = [(number, range(each.nbytes)) for number, each in enumerate(buffers)]
    return record_trace(lambda: work(*buffers), extents, addresses(buffers))


def test_views_move_with_their_buffers_and_no_tensor_is_kept():
    def work(x, room):
        torch.mul(x[:2], x[2:], out=room[4:].view(2, 4))
        x[1] += room[8:]

    def view(traced):
        return second[traced.buffer].as_strided(traced.shape, traced.strides, traced.offset // 4)

    first, second = [(torch.randn(4, 4), torch.zeros(12)) for _ in "ab"]
    want = [each.clone() for each in second]
    trace, held = recorded(work, *first), weakref.ref(first[0])
    del first
    trace.play(addresses(second), view, CPU)
    work(*want)
    assert held() is None and all(map(torch.equal, second, want))


@pytest.mark.parametrize(
    "work",
    [lambda x: x.add_(ELSEWHERE), lambda x: x.add_(x.flip(0)), lambda x: x.mul_(x[0].item())],
    ids=["touches other memory", "allocates", "reads a value"],
)
def test_work_that_cannot_be_repeated_is_done_and_not_recorded(work):
    x = torch.full((4,), 2.0)
    assert recorded(work, x) is None and x.tolist() == work(torch.full((4,), 2.0)).tolist()


def test_two_buffers_in_the_same_place_cannot_be_told_apart():
    x = torch.ones(4)
    assert recorded(lambda a, b: a.add_(b), x, x) is None
