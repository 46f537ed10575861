"""The emulator itself, on kernels of a few lines."""

import struct
from types import SimpleNamespace

import pytest
import torch
from halo_emulation import KernelFault

UNIT = """
#include "ptx/math.cuh"
#include "ptx/sm80.cuh"
using namespace halo;
struct Probe {
  struct Params { float* in; u32* out; };
  static constexpr int kThreads = 64, kMinBlocks = 1;
  HALO_DEVICE static void run(const Params& p) {
    const u32 i = blockIdx.x * kThreads + threadIdx.x;
    %s
  }
};
HALO_KERNEL(probe, Probe)
"""


class Probe(SimpleNamespace):
    name, kernel = "probe", "Probe"
    __hash__ = object.__hash__

    def source(self):
        return UNIT % self.body


def run(card, body, values=None, shared_bytes=0):
    """One output word for each input value, and a thread for each."""
    values = torch.arange(128.0) if values is None else values
    out = torch.zeros(len(values), dtype=torch.int32)
    params = struct.pack("<2Q", values.data_ptr(), out.data_ptr())
    card.launch(Probe(body=body), (len(values) // 64, 1, 1), 64, shared_bytes, params)
    return out


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if (i % 2) __syncthreads(); else __shfl_xor_sync(kFullWarp, i, 1);", "deadlock"),
        ("i % 2 ? __reduce_max_sync(kFullWarp, i) : __shfl_sync(kFullWarp, i, 0);", "deadlock"),
        ("p.out[i + 1] = 1;", "write of 4 bytes at offset 512 of a tensor of 512 bytes"),
        ("p.out[i] = p.in[int(i) - 1];", "out of bounds: read"),
        ("p.out[i] = load_vector(u64(p.in + 2), true).pair[0];", "misaligned read of 16"),
        ("__shared__ u32 words[63]; words[threadIdx.x] = i; p.out[i] = words[0];", "index 63"),
        ("extern __shared__ u32 words[]; words[i] = i;", "offset 16 of a shared array of 16"),
        ("p.out[i] = 7 / p.out[i];", "divided by zero"),
        ('asm volatile("bar.arrive 1, 64;");', "bar.arrive is not emulated"),
    ],
)
def test_a_fault_is_an_error(emulated_card, body, message):
    with pytest.raises(KernelFault, match=message):
        run(emulated_card, body, shared_bytes=16)


def test_a_freed_tensor_is_out_of_bounds(emulated_card):
    params = struct.pack("<2Q", 0, torch.zeros(64).data_ptr())
    with pytest.raises(KernelFault, match="out of bounds: write"):
        emulated_card.launch(Probe(body="p.out[i] = 1;"), (1, 1, 1), 64, 0, params)


def test_each_block_finds_shared_memory_poisoned(emulated_card):
    body = """
    __shared__ u32 fixed[64];
    extern __shared__ u32 sized[];
    p.out[i] = fixed[threadIdx.x] & sized[threadIdx.x];
    fixed[threadIdx.x] = sized[threadIdx.x] = 0;
    """
    assert run(emulated_card, body, shared_bytes=256).view(torch.float32).isnan().all()


def test_a_copy_arrives_only_with_its_own_group(emulated_card):
    body = """
    extern __shared__ u32 words[];
    if (i) return;
    for (int n = 0; n < 2; ++n) {
      copy_async(shared_address(words + 4 * n), u64(p.in + 4 * n + 4), true);
      asm volatile("cp.async.commit_group;");
    }
    p.out[0] = words[0];
    asm volatile("cp.async.wait_group 1;");
    p.out[1] = words[0], p.out[2] = words[4];
    asm volatile("cp.async.wait_group 0;");
    p.out[3] = words[4];
    """
    seen = run(emulated_card, body, shared_bytes=32).view(torch.float32)[:4]
    assert seen.nan_to_num(-1).tolist() == [-1, 4, -1, 8]


@pytest.mark.parametrize(
    ("dtype", "packed"),
    [
        (torch.float16, "pack_pair<false>(p.in[i], 0)"),
        (torch.bfloat16, "pack_pair<true>(p.in[i], 0)"),
        (torch.float8_e4m3fn, "pack_e4m3(p.in[i], 0, 0, 0)"),
    ],
    ids=str,
)
def test_conversions_round_as_torch_does(emulated_card, dtype, packed):
    # Every sign and exponent, with each kind of tie and the values next to it.
    leading = torch.arange(-(2**15), 2**15, dtype=torch.int32)[:, None] << 16
    trailing = torch.tensor([0, 1, 0x1000, 0x3000, 0x7FFF, 0x8000, 0x8001], dtype=torch.int32)
    values = (leading | trailing).flatten().view(torch.float32)
    words = run(emulated_card, f"p.out[i] = {packed};", values)
    wanted = (values.clamp(-448, 448) if dtype.itemsize == 1 else values).to(dtype)
    ours = words.view(dtype)[:: 4 // dtype.itemsize]
    torch.testing.assert_close(ours.float(), wanted.float(), rtol=0, atol=0, equal_nan=True)
