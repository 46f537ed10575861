// An RMS norm over all heads of a token, then RoPE by ComfyUI's 2 x 2 matrices, in place. It is
// fp32, rounded once.
//
// A block holds a token. A thread has the same run of eight values from each half of a head, so both
// values of a pair are its own under either pairing. It has that of kHeads heads.
#pragma once
#include "token_passes/table.cuh"

namespace halo {

struct TokenTurnParams {
  u64 x, matrices;  // these and all strides, which are in bytes, are multiples of 16
  i64 token_stride, matrices_token_stride;
  ChannelTable gain;
  i32 head_stride, matrices_head_stride;
  i32 heads, width, dtype, matrices_dtype;
  i32 split;  // pair i is values i and i + width / 2; else 2 i and 2 i + 1
  float eps;
};

struct TokenTurn {
  using Params = TokenTurnParams;
  static constexpr int kThreads = 512, kMinBlocks = 2, kHeads = 2;

  HALO_DEVICE static float block_sum(float value) {
    __shared__ float of_warps[kThreads / 32];
    HALO_UNROLL for (int bit = 1; bit < 32; bit *= 2) value += __shfl_xor_sync(kFullWarp, value, bit);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = threadIdx.x % 16 < blockDim.x / 32 ? of_warps[threadIdx.x % 16] : 0;
    HALO_UNROLL for (int bit = 1; bit < 16; bit *= 2) value += __shfl_xor_sync(kFullWarp, value, bit);
    return value;
  }

  // Turns four pairs, from a head's pair `first` on. Pair i is a[kStep * i] and b[kStep * i].
  template <int kStep>
  HALO_DEVICE static void turn(const Params& p, u64 matrices, u32 first, float* a, float* b) {
    float m[16];
    ChannelTable{matrices, 0, p.matrices_dtype}.read<2>(
        0, 4 * first, 16, [](int i) { return 8 * i; }, m,
        [](float& element, float stored) { element = stored; });
    HALO_UNROLL for (int i = 0; i < 4; ++i) {
      const float x = a[kStep * i], y = b[kStep * i];
      a[kStep * i] = fmaf(m[4 * i], x, m[4 * i + 1] * y);
      b[kStep * i] = fmaf(m[4 * i + 2], x, m[4 * i + 3] * y);
    }
  }

  HALO_DEVICE static void run(const Params& p) {
    const u32 runs = p.width / 16, first_head = threadIdx.x / runs * kHeads;
    const u32 first = threadIdx.x % runs * 8, half = p.width / 2;
    const u64 x = p.x + blockIdx.x * p.token_stride + i64(first_head) * p.head_stride + 2 * first;
    auto address = [&](int head, int side) { return x + head * p.head_stride + side * p.width; };

    Vector packed[kHeads][2];
    HALO_UNROLL for (int i = 0; i < 2 * kHeads; ++i)
      packed[i / 2][i % 2] = load_vector(address(i / 2, i % 2), first_head + i / 2 < p.heads);
    float squares = 0;
    HALO_UNROLL for (int i = 0; i < 2 * kHeads; ++i) {
      float values[8];
      unpack(packed[i / 2][i % 2], p.dtype, values);
      HALO_UNROLL for (int j = 0; j < 8; ++j) squares = fmaf(values[j], values[j], squares);
      pin_registers(packed[i / 2][i % 2].pair);  // or the floats are kept, in twice the registers
    }
    const float factor = rsqrtf(__fdividef(block_sum(squares), p.heads * p.width) + p.eps);

    HALO_UNROLL for (int i = 0; i < kHeads; ++i) {
      const u32 head = first_head + i;
      if (head >= p.heads) return;
      float values[2][8];
      HALO_UNROLL for (int side = 0; side < 2; ++side) {
        float gain[8];
        p.gain.load_factors(head * p.width + side * half + first, p.heads * p.width, gain);
        unpack(packed[i][side], p.dtype, values[side]);
        HALO_UNROLL for (int j = 0; j < 8; ++j) values[side][j] *= factor * gain[j];
      }
      const u64 matrices =
          p.matrices + blockIdx.x * p.matrices_token_stride + i64(head) * p.matrices_head_stride;
      HALO_UNROLL for (int n = 0; n < 2; ++n) {
        if (p.split) turn<1>(p, matrices, first + 4 * n, values[0] + 4 * n, values[1] + 4 * n);
        else turn<2>(p, matrices, (first + n * half) / 2, values[n], values[n] + 1);
      }
      HALO_UNROLL for (int side = 0; side < 2; ++side)
        store_vector(address(i, side), pack(values[side], p.dtype), true);
    }
  }
};

}  // namespace halo
