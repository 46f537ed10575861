"""Attention with one wide head, against a softmax in fp64."""

import pytest
import torch

from comfy_halo.kernels_native.attention import ATTENTION
from comfy_halo.kernels_native.dispatch import Backend, select

HALF, BFLOAT = torch.float16, torch.bfloat16
WIDTHS = (384, 512, 640, 1024)


def attend(backend, frames, contexts):
    """Into every other row of a poisoned tensor, whose other rows must stay so."""
    height, width, depth = frames[0].shape
    whole = frames[0].new_full((len(frames), 2, height, width, depth // 3), torch.nan)
    kernels = Backend(backend).select(ATTENTION, whole.shape[-1]).kernels
    kernels.attend(frames, contexts, whole[:, 0].unbind())
    assert whole[:, 1].isnan().all()
    return whole[:, 0]


def assert_attended(out, frame, context):
    """Allows for rounding the result and each weight, and for summing the scores in fp32."""
    query = frame.double().flatten(0, 1).chunk(3, dim=1)[0]
    _, key, value = context.double().flatten(0, 1).chunk(3, dim=1)
    weights = (query @ key.T / key.shape[1] ** 0.5).softmax(1)
    exact, eps = weights @ value, torch.finfo(out.dtype).eps
    allowed = 0.51 * eps * exact.abs() + (0.51 * eps + 2e-4) * (weights @ value.abs()) + 1e-6
    assert ((out.flatten(0, 1) - exact).abs() / allowed).max() <= 1


@pytest.mark.pairwise
@pytest.mark.parametrize("dtype", [HALF, BFLOAT])
@pytest.mark.parametrize("channels", WIDTHS)
@pytest.mark.parametrize("size", [(1, 1), (3, 5), (8, 16), (3, 43), (19, 23)])
def test_frames_attend_to_themselves(backend, device, size, channels, dtype):
    frames = (2 * torch.randn(5, *size, 3 * channels, device=device)).to(dtype).unbind()
    for out, frame in zip(attend(backend, frames, frames), frames, strict=True):
        assert_attended(out, frame, frame)


@pytest.mark.parametrize("channels", [*WIDTHS, 64])
def test_frames_attend_to_their_whole_clip(backend, device, channels):
    clip = (2 * torch.randn(6 * 9, 17, 3 * channels, device=device)).half()
    frames = clip.chunk(6)[2:5]
    for out, frame in zip(attend(backend, frames, [clip] * 3), frames, strict=True):
        assert_attended(out, frame, clip)


@pytest.mark.parametrize("channels", WIDTHS)
@pytest.mark.parametrize("first, last", [(-150, 150), (150, -150), (-150, -150)])
def test_scores_beyond_the_exponentials_range(backend, device, channels, first, last):
    """Rising ones move the maximum all along; beside low ones, a padded key would win."""
    frame = torch.randn(21, 25, 3 * channels, device=device)
    frame[..., 0] = channels**0.5
    frame[..., channels] = torch.linspace(first, last, 21 * 25).view(21, 25)
    frame = frame.half()
    assert_attended(attend(backend, [frame], [frame])[0], frame, frame)


@pytest.mark.parametrize("dtype", [HALF, BFLOAT])
@pytest.mark.parametrize("channels", WIDTHS)
@pytest.mark.parametrize("rise", [0, 4, 400])
@pytest.mark.parametrize("rows", [128, 129, 259])
def test_contexts_long_enough_to_be_stored_in_parts(backend, device, rows, rise, channels, dtype):
    """Later keys outweigh what was stored not at all, somewhat, or wholly."""
    # Every width has one case in both dtypes. In the narrowest one's others, they take turns.
    has_turn = channels == 384 and (dtype == HALF) == ((rows == 129) == (rise == 4))
    if device.type == "cpu" and (rows, rise) != (129, 4) and not has_turn:
        pytest.skip("takes the emulator seconds")
    clip = torch.randn(rows, 64, 3 * channels, device=device)
    clip[..., 0] = channels**0.5
    clip[..., channels] = torch.linspace(0, rise, rows)[:, None]
    clip[..., 2 * channels :] += torch.linspace(-3, 5, rows, device=device)[:, None, None]
    clip = clip.to(dtype)
    assert_attended(attend(backend, [clip[:3]], [clip])[0], clip[:3], clip)


@pytest.mark.parametrize("part", range(3), ids=["query", "key", "value"])
def test_a_nan_spreads_within_its_frame_only(backend, device, part):
    clip = torch.randn(2, 9, 17, 3 * 384, device=device).half()
    clip[1, 0, 0, 384 * part] = torch.nan
    out = attend(backend, clip.unbind(), clip.unbind())
    assert out[0].isfinite().all() and out[1, 0, 0, 0].isnan()


@pytest.mark.gpu
@pytest.mark.parametrize("channels", WIDTHS)
def test_a_4k_frame_is_right_and_repeats_its_bits(channels):
    backend = select(torch.device("cuda", 0)).name
    torch.manual_seed(0)
    frame = (torch.randn(270, 480, 3 * channels, device="cuda") * 1.5).half()
    frame[..., 2 * channels :] += 3  # a bias in the long sums would show
    out, again = (attend(backend, [frame], [frame])[0] for _ in range(2))
    assert torch.equal(out, again)
    for row in (0, 133, 269):
        assert_attended(out[row : row + 1], frame[row : row + 1], frame)
