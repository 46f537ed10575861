// The passes that need no statistics: a gated activation, or a gated residual. Each is fp32, rounded
// once. Channels are a multiple of 8, and rows start on 16 bytes.
#pragma once
#include "linear/activation.cuh"
#include "token_passes/table.cuh"

namespace halo {

struct TokenMapParams {
  GatedProduct of;
  u64 out;         // may be either input
  i64 out_stride;  // bytes between tokens
  ResidualGate gate;
  i32 tokens, channels, dtype;
  i32 is_residual;  // the result is b + gate * a, instead of the product
};

// A thread takes the same eight channels of kTokens tokens.
struct TokenMap {
  using Params = TokenMapParams;
  static constexpr int kThreads = 256, kMinBlocks = 3, kTokens = 4;

  HALO_DEVICE static void run(const Params& p) {
    const u32 index = blockIdx.x * kThreads + threadIdx.x, vectors = p.channels / 8;
    const u32 first = index / vectors * kTokens, channel = index % vectors * 8;
    const GatedProduct& of = p.of;

    Vector as[kTokens], bs[kTokens];
    HALO_UNROLL for (u32 n = 0; n < kTokens; ++n) {
      const u32 token = first + n;
      const bool valid = token < p.tokens;
      as[n] = load_vector(of.a + token * of.a_stride + 2 * channel, valid && !of.head_dim);
      bs[n] = load_vector(of.b + token * of.b_stride + 2 * channel, valid && of.b);
    }
    float heads[kTokens] = {}, gate[8];
    if (of.head_dim) {
      HALO_UNROLL for (u32 n = 0; n < kTokens; ++n)
        heads[n] = of.load_head(first + n, channel, first + n < p.tokens);
      activate<kTokens>(of.activation, heads);
    }

    HALO_UNROLL for (u32 n = 0; n < kTokens; ++n) {
      const u32 token = first + n;
      if (token >= p.tokens) return;
      float a[8], b[8];
      unpack(as[n], p.dtype, a);
      unpack(bs[n], p.dtype, b);
      if (p.is_residual) {
        if (n == 0 || p.gate.table.row_stride)
          p.gate.table.load_factors(p.gate.row(token), channel, p.channels, gate);
        HALO_UNROLL for (int i = 0; i < 8; ++i) a[i] = fmaf(gate[i], a[i], b[i]);
      } else if (of.head_dim) {
        HALO_UNROLL for (int i = 0; i < 8; ++i) a[i] = of.scale * heads[n] * b[i];
      } else {
        activate<8>(of.activation, a);
        if (of.b) {
          HALO_UNROLL for (int i = 0; i < 8; ++i) a[i] *= of.scale * b[i];
        }
      }
      store_vector(p.out + token * p.out_stride + 2 * channel, pack(a, p.dtype), true);
    }
  }
};

}  // namespace halo
