// An RMS or layer norm over each token's channels, with its gain and modulation, to 16 or 8 bits.
//
//   out = (normalised(x) * gain + bias) * (1 + scale) + shift
//
// A token stays in fp32 registers from its one read to its one rounding. It is held by a power of
// two of a warp's threads, or else by a whole block. Channels are a multiple of 8, and rows start
// on 16 bytes. Rows of codes have room for the channels rounded up to 16.
#pragma once
#include "linear/quantize.cuh"
#include "token_passes/table.cuh"

namespace halo {

enum TokenOutput : i32 { kValues = 0, kInt8Codes = 1, kFp8Codes = 2 };

struct TokenNormParams {
  u64 x, out;
  i64 x_stride, out_stride;  // bytes between tokens
  ChannelTable gain, bias, scale, shift;
  float* scales;           // of the codes
  const float* fp8_scale;  // null for 1
  i32 tokens, channels, dtype;
  i32 token_threads;
  i32 centred;  // a layer norm
  i32 first_token, group_tokens;
  i32 rotation_group;
  float eps;
};

template <TokenOutput kOutput>
struct TokenNorm {
  using Params = TokenNormParams;
  static constexpr int kColumns = kOutput == kValues ? 32 : RowPiece::kColumns;
  static constexpr int kVectors = kColumns / 8;
  static constexpr int kThreads = 16384 / kColumns, kMinBlocks = kOutput == kValues ? 1 : 2;

  // Combines a value from each of a token's threads. Each use in a kernel has a kUse of its own.
  template <int kUse, class Combine>
  HALO_DEVICE static float reduce(const Params& p, float value, Combine combine) {
    __shared__ float of_warps[kThreads / 32];
    HALO_UNROLL for (int bit = 1; bit < 32; bit *= 2)
      if (bit < p.token_threads) value = combine(value, __shfl_xor_sync(kFullWarp, value, bit));
    if (p.token_threads <= 32) return value;
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warps[0];
    HALO_NO_UNROLL for (int warp = 1; warp < p.token_threads / 32; ++warp)
      value = combine(value, of_warps[warp]);
    return value;
  }

  HALO_DEVICE static void quantize(const Params& p, const float (&values)[kColumns], u32 token,
                                   int thread, int channels) {
    RowPiece piece;
    HALO_UNROLL for (int i = 0; i < kColumns; ++i) piece.value[i / 16][i % 16] = values[i];
    if (p.rotation_group) piece.rotate(p.rotation_group);
    const float factor = RowPiece::rotation_scale(p.rotation_group);
    float scale;
    if constexpr (kOutput == kFp8Codes) {
      scale = p.fp8_scale ? __ldg(p.fp8_scale) : 1.f;
    } else {
      const float peak = reduce<2>(p, piece.peak(0), [](float a, float b) { return max_or_nan(a, b); });
      scale = int8_scale(peak * factor);
    }
    if (thread == 0 && channels) p.scales[token] = scale;
    piece.store<kOutput == kFp8Codes>(p.out + token * p.out_stride, RowPiece::first_column(thread),
                                      channels, __fdividef(factor, scale));
  }

  HALO_DEVICE static void run(const Params& p) {
    const u32 token = blockIdx.x * (blockDim.x / p.token_threads) + threadIdx.x / p.token_threads;
    const int thread = threadIdx.x % p.token_threads;
    // Threads past the last token take part in the shuffles, with no channels.
    const int channels = token < p.tokens ? p.channels : 0;
    auto first = [&](int i) {
      if constexpr (kOutput == kValues) return 8 * (i * p.token_threads + thread);
      else return RowPiece::first_column(thread) + i / 2 * 64 + i % 2 * 8;
    };
    auto add = [](float a, float b) { return a + b; };

    Vector packed[kVectors];
    HALO_UNROLL for (int i = 0; i < kVectors; ++i)
      packed[i] = load_vector(p.x + token * p.x_stride + 2 * first(i), first(i) < channels);
    float values[kColumns];
    HALO_UNROLL for (int i = 0; i < kVectors; ++i) {
      float eight[8];
      unpack(packed[i], p.dtype, eight);
      HALO_UNROLL for (int j = 0; j < 8; ++j) values[8 * i + j] = eight[j];
    }

    // The mean is taken off before squaring, so that a large one costs no precision.
    if (p.centred) {
      float sum = 0;
      HALO_UNROLL for (int i = 0; i < kColumns; ++i) sum += values[i];
      const float mean = __fdividef(reduce<0>(p, sum, add), p.channels);
      HALO_UNROLL for (int i = 0; i < kColumns; ++i) values[i] -= first(i / 8) < channels ? mean : 0;
    }
    float squares = 0;
    HALO_UNROLL for (int i = 0; i < kColumns; ++i) squares = fmaf(values[i], values[i], squares);
    const float factor = rsqrtf(__fdividef(reduce<1>(p, squares, add), p.channels) + p.eps);
    HALO_UNROLL for (int i = 0; i < kColumns; ++i) values[i] *= factor;

    const u32 group = (p.first_token + token) / p.group_tokens;
    auto apply = [&](const ChannelTable& table, auto use) {
      table.apply<kVectors>(group, channels, first, values, use);
    };
    apply(p.gain, [](float& value, float gain) { value *= gain; });
    apply(p.bias, [](float& value, float bias) { value += bias; });
    apply(p.scale, [](float& value, float scale) { value = fmaf(value, scale, value); });
    apply(p.shift, [](float& value, float shift) { value += shift; });

    if constexpr (kOutput == kValues) {
      HALO_UNROLL for (int i = 0; i < kVectors; ++i) {
        float eight[8];
        HALO_UNROLL for (int j = 0; j < 8; ++j) eight[j] = values[8 * i + j];
        store_vector(p.out + token * p.out_stride + 2 * first(i), pack(eight, p.dtype),
                     first(i) < channels);
      }
    } else {
      quantize(p, values, token, thread, channels);
    }
  }
};

}  // namespace halo
