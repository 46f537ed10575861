// An RMS norm over each head of q and k, then RoPE by the angles of a grid's axes, in place. It is
// fp32, rounded once.
//
// Neighbouring threads, a power of two of them, hold a head in runs of eight values. A thread takes
// the same run of kHeads heads of q and of k, which all share its angles.
#pragma once
#include "token_passes/table.cuh"

namespace halo {

// Token i takes row i / repeat % positions, for the pairs before `end` that no earlier axis has.
struct RopeAxis {
  u64 cos, sin;
  i32 position_stride, pair_stride;  // in elements
  i32 positions, repeat, end, dtype;
};

struct RopeHeads {
  u64 base;
  i64 token_stride, head_stride;  // in bytes, and multiples of 16
  ChannelTable gain;
};

struct TokenRopeParams {
  RopeHeads q, k;
  RopeAxis axes[3];
  i32 tokens, heads, head_dim, dtype;
  i32 log2_head_threads;
  i32 pairs;
  i32 split;  // pair i is values i and i + pairs, which is a multiple of 8; else 2 i and 2 i + 1
  i32 normalised;
  float eps;
};

struct TokenRope {
  using Params = TokenRopeParams;
  static constexpr int kThreads = 128, kMinBlocks = 4, kHeads = 4, kAxes = 3;

  // Value i becomes value * cos[i] + partner * sin[i].
  struct Angles {
    float cos[8], sin[8];

    HALO_DEVICE Angles(const Params& p, u32 token, int first) {
      HALO_UNROLL for (int i = 0; i < 8; ++i) cos[i] = 1, sin[i] = 0;
      const bool is_second = p.split && first >= p.pairs;
      const int first_pair = p.split ? first - is_second * p.pairs : first / 2;
      const int count = p.split ? 8 : 4;
      int begin = 0;
      HALO_NO_UNROLL for (int a = 0; a < kAxes && begin < p.pairs; begin = p.axes[a++].end) {
        const RopeAxis& axis = p.axes[a];
        const i64 row = i64(token / axis.repeat % axis.positions) * axis.position_stride;
        with_dtype(axis.dtype, [&](auto dtype) {
          HALO_UNROLL for (int i = 0; i < 8; ++i) {
            const int pair = first_pair + i;
            if (i < count && pair >= begin && pair < axis.end) {
              const i64 at = row + i64(pair - begin) * axis.pair_stride;
              cos[i] = load_element(axis.cos, at, decltype(dtype)::value);
              sin[i] = load_element(axis.sin, at, decltype(dtype)::value);
            }
          }
        });
      }
      if (p.split) {
        HALO_UNROLL for (int i = 0; i < 8; ++i) sin[i] = is_second ? sin[i] : -sin[i];
      } else {
        HALO_UNROLL for (int i = 7; i >= 0; --i)
          cos[i] = cos[i / 2], sin[i] = i % 2 ? sin[i / 2] : -sin[i / 2];
      }
    }
  };

  HALO_DEVICE static void normalise(const Params& p, const float (&gain)[8], float (&values)[8]) {
    float squares = 0;
    HALO_UNROLL for (int i = 0; i < 8; ++i) squares = fmaf(values[i], values[i], squares);
    HALO_UNROLL for (int bit = 0; bit < 5; ++bit)
      if (bit < p.log2_head_threads) squares += __shfl_xor_sync(kFullWarp, squares, 1 << bit);
    const float factor = rsqrtf(__fdividef(squares, p.head_dim) + p.eps);
    HALO_UNROLL for (int i = 0; i < 8; ++i) values[i] *= factor * gain[i];
  }

  HALO_DEVICE static void run(const Params& p) {
    const u32 index = blockIdx.x * kThreads + threadIdx.x, unit = index >> p.log2_head_threads;
    const u32 groups = (p.heads + kHeads - 1) / kHeads;
    const u32 token = unit / groups, first_head = unit % groups * kHeads;
    const int first = 8 * (index - (unit << p.log2_head_threads));
    // Threads with nothing to do take part in the shuffles, with no heads.
    const int heads = token < p.tokens && first < p.head_dim ? p.heads - first_head : 0;
    auto address = [&](const RopeHeads& of, int head) {
      return of.base + token * of.token_stride + (first_head + head) * of.head_stride + 2 * first;
    };

    Vector packed[2][kHeads];
    HALO_UNROLL for (int i = 0; i < 2 * kHeads; ++i)
      packed[i / kHeads][i % kHeads] =
          load_vector(address(i < kHeads ? p.q : p.k, i % kHeads), i % kHeads < heads);
    const Angles angles(p, token, first);
    const int apart = first < p.pairs ? p.pairs / 8 : first < 2 * p.pairs ? -p.pairs / 8 : 0;
    const int partner_lane = threadIdx.x % 32 + apart;

    HALO_UNROLL for (int which = 0; which < 2; ++which) {
      const RopeHeads& of = which ? p.k : p.q;
      float gain[8];
      of.gain.load_factors(0, first, p.head_dim, gain);
      HALO_UNROLL for (int head = 0; head < kHeads; ++head) {
        float values[8], partners[8];
        unpack(packed[which][head], p.dtype, values);
        if (p.normalised) normalise(p, gain, values);
        if (p.split) {
          HALO_UNROLL for (int i = 0; i < 8; ++i)
            partners[i] = __shfl_sync(kFullWarp, values[i], partner_lane);
        } else {
          HALO_UNROLL for (int i = 0; i < 8; ++i) partners[i] = values[i ^ 1];
        }
        HALO_UNROLL for (int i = 0; i < 8; ++i)
          values[i] = fmaf(values[i], angles.cos[i], partners[i] * angles.sin[i]);
        store_vector(address(of, head), pack(values, p.dtype), head < heads);
      }
    }
  }
};

}  // namespace halo
