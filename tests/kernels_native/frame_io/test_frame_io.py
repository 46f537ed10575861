"""The kernels at a network's thin ends."""

import pytest
import torch
import torch.nn.functional as F
from halo_support.tensors import assert_rounded

from comfy_halo.kernels_native.dispatch.backend import Backend
from comfy_halo.kernels_native.frame_io import FRAME_IO
from comfy_halo.kernels_native.frame_io.spec import EmitJob, IngestJob, ValueMap

HALF, BFLOAT = torch.float16, torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.float32, HALF, BFLOAT])
def test_ingest_unfolds_a_band(backend, device, dtype):
    clip = torch.rand(3, 18, 21, 70, device=device).to(dtype).movedim(0, -1)
    out = torch.full((18, 11, 70, 32), torch.nan, dtype=HALF, device=device)
    Backend(backend).select(FRAME_IO).kernels.ingest(
        IngestJob(clip, out.unbind(), 3, ValueMap(2, -1), top=10)
    )
    patches = F.unfold((clip.double() * 2 - 1).movedim(-1, 1), 3, padding=1)
    exact = patches.view(18, 3, 9, 21, 70).permute(0, 3, 4, 2, 1).flatten(3)[:, 10:]
    assert_rounded(out, F.pad(exact, (0, 5)))


@pytest.mark.parametrize("dtype", [torch.float32, HALF, BFLOAT])
def test_emit_adds_taps_and_reports_overflow(backend, device, dtype):
    taps, bias = torch.randn(2, 5, 90, 32, device=device).half(), torch.randn(3, device=device)
    out = torch.full((3, 1, 5, 90), torch.nan, dtype=dtype, device=device).movedim(0, -1)
    flag = torch.zeros(1, dtype=torch.int32, device=device)
    job = EmitJob([[None, *taps]], out, 3, bias, ValueMap(0.2, 0.5, 0, 1), flag)
    Backend(backend).select(FRAME_IO).kernels.emit(job)
    terms = F.pad(taps.double()[..., :27].unflatten(3, (3, 3, 3)), (0, 0, 0, 0, 0, 0, 1, 1))
    total = sum(terms[t, :, x : x + 90, t + 1, x] for t in range(2) for x in range(3)) + bias
    assert_rounded(out[0], (total * 0.2 + 0.5).clamp(0, 1))
    assert not flag.item()
    taps[1, 2, 3, 22] = torch.inf
    Backend(backend).select(FRAME_IO).kernels.emit(job)
    assert flag.item()
