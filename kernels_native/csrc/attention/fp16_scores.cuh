// The two arithmetics for attention's scores. A Pair is a lane's scores of one query with two
// neighbouring keys, and four of them, once they are weights, are an A fragment.
#pragma once
#include "ptx/halves.cuh"
#include "ptx/math.cuh"
#include "ptx/sm80.cuh"

namespace halo {

HALO_DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }

template <class Value>
HALO_DEVICE Value from_lane_of_quad(Value x, int lane) {
  return __shfl_sync(kFullWarp, x, lane, 4);
}

// Lane t of a quad gets the combination of all four lanes' values[t].
template <class Combine>
HALO_DEVICE float reduce_and_scatter(const float (&values)[4], Combine combine) {
  auto halve = [&](float even, float odd, u32 bit) {
    const bool is_odd = threadIdx.x & bit;
    return combine(is_odd ? odd : even, __shfl_xor_sync(kFullWarp, is_odd ? even : odd, bit));
  };
  const float first = halve(values[0], values[1], 1), second = halve(values[2], values[3], 1);
  return halve(first, second, 2);
}

// `scale`, or the power of two that keeps its product with `top` under 2^(kBits + 1). That acts only
// on scores which are too large for their format to give a softmax anyway.
template <int kBits>
HALO_DEVICE float held_down(float scale, float top) {
  const u32 exponent = __float_as_uint(fmaxf(fabsf(top), 0.5f)) >> 23;
  return fminf(scale, __uint_as_float((254 + kBits - exponent) << 23));
}

// Scores are summed in fp16, and stay packed until they are weights.
struct HalfScores {
  using Pair = u32;

  HALO_DEVICE static void multiply(Pair* d, const u32 (&a)[4], const u32* b) {
    mma_half(d[0], d[1], a, b[0], b[1]);
  }

  // Leaves only the first `count` of the two.
  HALO_DEVICE static Pair masked(Pair x, int count) {
    return count > 1 ? x : 0xfc000000u | (count > 0 ? x & 0xffff : 0xfc00);
  }

  HALO_DEVICE static Pair larger(Pair a, Pair b) { return max_halves(a, b); }

  HALO_DEVICE static float largest(Pair x) {
    float low, high;
    unpack_pair<false>(x, low, high);
    return fmaxf(low, high);
  }

  // The slope and offset from a score to its weight's logarithm. `scale` is a power of two, so both
  // are exact.
  HALO_DEVICE static Pair line(float top, float scale) {
    const float slope = held_down<14>(scale, top);
    return pack_pair<false>(slope, -top * slope);
  }

  HALO_DEVICE static u32 weights(Pair x, Pair line) {
    return exp2_halves(scale_and_shift_halves(x, line));
  }

  HALO_DEVICE static Pair from_lane(Pair x, int lane) { return from_lane_of_quad(x, lane); }
};

// Scores are summed in fp32, for heads so sharp that fp16 would round them too coarsely.
struct FloatScores {
  using Pair = float2;

  HALO_DEVICE static void multiply(Pair* d, const u32 (&a)[4], const u32* b) {
    mma_float<false>(d[0].x, d[0].y, d[1].x, d[1].y, a, b[0], b[1]);
  }

  HALO_DEVICE static Pair masked(Pair x, int count) {
    return make_float2(count > 0 ? x.x : minus_infinity(), count > 1 ? x.y : minus_infinity());
  }

  HALO_DEVICE static Pair larger(Pair a, Pair b) {
    return make_float2(fmaxf(a.x, b.x), fmaxf(a.y, b.y));
  }

  HALO_DEVICE static float largest(Pair x) { return fmaxf(x.x, x.y); }

  // The offset is rounded by at most 2^-4, so no weight is much above 1.
  HALO_DEVICE static Pair line(float top, float scale) {
    const float slope = held_down<20>(scale, top);
    return make_float2(slope, -top * slope);
  }

  HALO_DEVICE static u32 weights(Pair x, Pair line) {
    return pack_pair<false>(exp2_approx(fmaf(x.x, line.x, line.y)),
                            exp2_approx(fmaf(x.y, line.x, line.y)));
  }

  HALO_DEVICE static Pair from_lane(Pair x, int lane) {
    return make_float2(from_lane_of_quad(x.x, lane), from_lane_of_quad(x.y, lane));
  }
};

}  // namespace halo
