// What follows a library's GEMM, value by value: an activation, or a gated residual. It is fp32,
// rounded once. Channels are a multiple of 8, and rows start on 16 bytes.
#pragma once
#include "linear/quantize.cuh"
#include "token_passes/table.cuh"

namespace halo {

// gelu(a), silu(a) * b, and b + gate * a.
enum TokenFunction : i32 { kGeluOf = 0, kSwiGluOf = 1, kGatedSum = 2 };

struct TokenMapParams {
  u64 a, b, out;                       // out may be either input
  i64 a_stride, b_stride, out_stride;  // bytes between tokens
  ChannelTable gate;
  i32 tokens, channels, dtype, function;
};

// A thread takes the same eight channels of kTokens tokens.
struct TokenMap {
  using Params = TokenMapParams;
  static constexpr int kThreads = 256, kMinBlocks = 3, kTokens = 4;

  HALO_DEVICE static void run(const Params& p) {
    const u32 index = blockIdx.x * kThreads + threadIdx.x, vectors = p.channels / 8;
    const u32 first = index / vectors * kTokens, offset = index % vectors * 16;

    Vector as[kTokens], bs[kTokens];
    HALO_UNROLL for (u32 n = 0; n < kTokens; ++n) {
      const u32 token = first + n;
      as[n] = load_vector(p.a + token * p.a_stride + offset, token < p.tokens);
      bs[n] = load_vector(p.b + token * p.b_stride + offset, token < p.tokens && p.b);
    }
    float gate[8];
    p.gate.load_factors(offset / 2, p.channels, gate);

    HALO_UNROLL for (u32 n = 0; n < kTokens; ++n) {
      float a[8], b[8];
      unpack(as[n], p.dtype, a);
      unpack(bs[n], p.dtype, b);
      if (p.function == kGeluOf) {
        HALO_UNROLL for (int i = 0; i < 8; ++i) a[i] = gelu_tanh(a[i]);
      } else if (p.function == kSwiGluOf) {
        HALO_UNROLL for (int i = 0; i < 8; ++i) a[i] = silu(a[i]) * b[i];
      } else {
        HALO_UNROLL for (int i = 0; i < 8; ++i) a[i] = fmaf(gate[i], a[i], b[i]);
      }
      const u32 token = first + n;
      store_vector(p.out + token * p.out_stride + offset, pack(a, p.dtype), token < p.tokens);
    }
  }
};

}  // namespace halo
