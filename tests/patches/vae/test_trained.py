"""The `full` promise on trained VAEs, with real photographs and with flat pictures."""

import functools
from dataclasses import replace

import pytest
import torch
from halo_support import result_psnr, trained

from comfy_halo.patches import patch_vae, records
from comfy_halo.patches.vae import targets

CASES = [(name, dtype) for name, dtypes in trained.DTYPES.items() for dtype in dtypes]


@pytest.fixture(scope="module")
def load():
    return functools.cache(trained.trained_vae)


@pytest.fixture(autouse=True)
def _exact_fp32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.inference_mode():
        yield


class _SummingInFp32(torch.overrides.TorchFunctionMode):
    """Convolves with one rounding, as torch does. Its own way takes minutes on a CPU without
    instructions for bf16."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.conv2d or not args[0].is_cpu:
            return function(*args, **kwargs or {})
        wide = (x.float() if isinstance(x, torch.Tensor) else x for x in args)
        return function(*wide, **kwargs or {}).to(args[0].dtype)


def _broken(stock, in_fp32, pictures, backend):
    broken = []
    for picture, pixels in pictures.items():
        latent = in_fp32.encode(pixels)
        for operation in ("encode", "decode"):
            x, exact = (
                (pixels, latent) if operation == "encode" else (latent, in_fp32.decode(latent))
            )
            ours = result_psnr(operation, getattr(patch_vae(stock), operation)(x), exact)
            record = records.latest()
            assert record["backend"] == backend, record["fallbacks"]
            with _SummingInFp32():
                theirs = result_psnr(operation, getattr(stock, operation)(x), exact)
            if ours < min(theirs - 1, 65) or "redone" in str(record["fallbacks"]):
                broken.append((operation, picture, round(ours, 1), round(theirs, 1)))
    return broken


@pytest.mark.parametrize("name", trained.HUB_NAMES)
def test_a_photograph_with_the_kernels_numerics(load, monkeypatch, name):
    """The torch references round where the kernels do. In bf16, stock's encode with SDXL's VAE is a
    fifth from its own in fp32, and must still pass the first-call check."""

    def as_on_tensor_cores(*arguments, choose=targets.choose):
        choice = choose(*arguments)
        scales = {"scales_stream": True, "scales_pixels": arguments[0].is_encoder}
        target = replace(choice.target, narrow=torch.float16, winograd=4, **scales)
        return choice._replace(target=target)

    monkeypatch.setenv("HALO_BACKEND", "torch")
    monkeypatch.setattr(targets, "choose", as_on_tensor_cores)
    cpu, pictures = torch.device("cpu"), {"astronaut": trained.photograph("astronaut", 64, 64)}
    stock, in_fp32 = (trained.trained_vae(name, d, cpu) for d in (torch.bfloat16, torch.float32))
    assert not _broken(stock, in_fp32, pictures, "torch")


@pytest.mark.gpu
@pytest.mark.no_emulation
@pytest.mark.parametrize("backend", ["wgmma", "mma"], indirect=True)
@pytest.mark.parametrize(("name", "dtype"), CASES, ids=str)
def test_photographs_and_flat_pictures(load, name, dtype, backend):
    pictures = {each: trained.photograph(each, 512, 512) for each in trained.PHOTOGRAPHS}
    pictures |= trained.with_flat_regions(pictures["astronaut"])
    broken = _broken(load(name, dtype), load(name, torch.float32), pictures, backend)
    # docs/precision.md explains this one: stock beats exact arithmetic on the same bf16 weights.
    known = [("decode", "nearly black")] * (name == "sdxl")
    assert not [each for each in broken if each[:2] not in known]
    if broken:
        pytest.xfail(f"stock's rounding cancels that of its weights: {broken}")
