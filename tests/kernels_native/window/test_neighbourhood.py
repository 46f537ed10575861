"""Neighbourhood attention against float64 attention over each query's own keys."""

import pytest
import torch

from comfy_halo.kernels_native import window
from comfy_halo.kernels_native.window import NeighbourhoodJob, reach

FP16, BF16 = torch.float16, torch.bfloat16


def exact(qkv, size, scale=0.125):
    """Dense attention over the whole clip, in which each query sees the keys nearest to it."""
    mask = torch.ones(1, 1, dtype=torch.bool)
    for length, extent in zip(qkv.shape[:3], size, strict=True):
        at = torch.arange(length)
        # Of two keys at the same distance, an even window has the earlier.
        nearest = (at - at[:, None] + 0.25).abs().argsort(1)[:, :extent]
        mask = torch.kron(mask, torch.zeros(length, length).scatter(1, nearest, 1).bool())
    q, k, v = qkv.cpu().double().view(len(mask), 3, -1, 64).permute(1, 2, 0, 3)
    weights = (q @ k.mT * scale).masked_fill_(~mask, -torch.inf).softmax(2)
    return (weights @ v).transpose(0, 1).reshape(*qkv.shape[:3], -1)


def assert_close(out, wanted):
    error = (out.cpu().double() - wanted).abs() / wanted.abs().amax(3, keepdim=True)
    assert error.max() < 2 * torch.finfo(out.dtype).eps


def whole_clip(qkv, out, size, **rest):
    frames = (each.unbind() for each in (*qkv.chunk(3, 3), out))
    return NeighbourhoodJob(*frames, size, qkv.shape[:2], **rest)


@pytest.mark.parametrize(
    ("clip", "size", "heads", "dtype"),
    [
        ((12, 13, 19), (11, 11, 11), 1, BF16),
        ((5, 9, 18), (3, 7, 7), 2, FP16),
        ((4, 7, 35), (3, 5, 5), 1, BF16),
        ((1, 8, 8), (11, 11, 11), 2, FP16),
        ((2, 1, 3), (3, 7, 7), 3, BF16),
        ((1, 1, 1), (3, 5, 5), 1, FP16),
        ((6, 6, 13), (4, 2, 10), 1, FP16),
        ((51, 2, 4), (17, 1, 1), 1, BF16),
        ((2, 3, 20), (3, 3, 13), 1, FP16),
    ],
    ids=str,
)
def test_a_whole_clip(backend, device, clip, size, heads, dtype):
    qkv = (1.5 * torch.randn(*clip, 3 * 64 * heads)).to(device, dtype)
    guarded = qkv.new_full([n + 1 for n in clip] + [64 * heads + 8], torch.nan)
    out = guarded[:-1, :-1, :-1, :-8]
    window.attend(backend, whole_clip(qkv, out, size))
    assert_close(out, exact(qkv, size))
    assert guarded.isfinite().sum() == out.numel()


@pytest.mark.parametrize("size", [(5, 7, 11), (3, 5, 5)], ids=str)
def test_steps_and_bands_in_place_read_nothing_beyond_their_reach(backend, device, size):
    qkv = (1.5 * torch.randn(11, 14, 12, 192)).to(device, BF16)
    wanted, (queries, keys_and_values) = exact(qkv, size), qkv.split((64, 128), 3)
    for frames in (range(1), range(1, 6), range(6, 9), range(9, 11)):
        for rows in (range(2), range(2, 11), range(11, 14)):
            seen = reach(frames, 11, size[0]), reach(rows, 14, size[1])
            halo = qkv.new_full((len(seen[0]) + 2, len(seen[1]) + 2, 12, 128), torch.nan)
            halo[1:-1, 1:-1] = keys_and_values[tuple(slice(s.start, s.stop) for s in seen)]
            keys, values = zip(*(frame.clone().chunk(2, 2) for frame in halo), strict=True)
            own = [queries[frame, rows.start : rows.stop] for frame in frames]
            origins = (frames.start, rows.start), (seen[0].start - 1, seen[1].start - 1)
            window.attend(
                backend, NeighbourhoodJob(own, keys, values, own, size, (11, 14), *origins)
            )
    assert_close(queries, wanted)


@pytest.mark.parametrize("columns", [11, 5])
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_huge_scores_outside_a_window_do_not_drown_those_inside(backend, device, columns, dtype):
    qkv = torch.randn(5, 6, 14, 192)
    qkv[..., 0] = 4
    ramps = torch.meshgrid(
        torch.arange(5) * 40, torch.arange(6) * -3, torch.arange(14) * 30, indexing="ij"
    )
    qkv[..., 64] = sum(ramps) - 300
    qkv = qkv.to(device, dtype)
    out = torch.full_like(qkv[..., :64], torch.nan)
    window.attend(backend, whole_clip(qkv, out, (3, 3, columns), scale=1.0))
    assert_close(out, exact(qkv, (3, 3, columns), scale=1.0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"clip": (9, 4), "query_origin": (1, 0)}, r"see the frames in range\(0, 6\)"),
        ({"key_origin": (0, 1)}, r"see the rows in range\(0, 4\)"),
        ({"clip": (3, 4)}, "leave a clip of 3"),
        ({"scale": 0.0}, "positive scale"),
        ({"outputs": [torch.empty(4, 4, 64)]}, "shaped as the queries"),
    ],
)
def test_a_job_that_would_leave_its_frames_is_refused(change, message):
    job = whole_clip(torch.zeros(4, 4, 4, 192), torch.empty(4, 4, 4, 64), (3, 3, 3))
    with pytest.raises(ValueError, match=message):
        window.attend("mma", job._replace(**change))
