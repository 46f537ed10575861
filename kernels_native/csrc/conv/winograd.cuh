// The order in which a job's segments are summed, and Winograd's output transform between them.
#pragma once
#include "conv/params.cuh"
#include "ptx/math.cuh"

namespace halo {

HALO_DEVICE constexpr int list_count(int frames) { return frames == 1 ? 1 : 2 * frames; }

// What a list may hold, so that only those main loops are compiled for it.
enum Holds { kAnyTaps, kWinogradPass, kSkip, kWinogradPassOrSkip };

template <Holds kValue>
struct HoldsTag {
  static constexpr Holds value = kValue;
};

template <int kRowCount, bool kBFloatOperands>
struct Taps {
  static constexpr int kRows = kRowCount;
  static constexpr bool kIsBFloat = kBFloatOperands;
};

// Calls add(Taps) with the segment's shape as compile-time constants. A Winograd pass is always
// three rows of fp16 taps, and a skip one row.
template <Holds kHolds, class Add>
HALO_DEVICE void with_taps(const ConvSegment& segment, Add add) {
  const bool bfloat = segment.dtype == kBFloat;
  if constexpr (kHolds == kWinogradPass) {
    add(Taps<3, false>{});
  } else if constexpr (kHolds == kSkip) {
    bfloat ? add(Taps<1, true>{}) : add(Taps<1, false>{});
  } else if constexpr (kHolds == kWinogradPassOrSkip) {
    segment.rows == 3 ? add(Taps<3, false>{}) : with_taps<kSkip>(segment, add);
  } else if (segment.rows == 3) {
    bfloat ? add(Taps<3, true>{}) : add(Taps<3, false>{});
  } else if (segment.rows == 2) {
    bfloat ? add(Taps<2, true>{}) : add(Taps<2, false>{});
  } else {
    with_taps<kSkip>(segment, add);
  }
}

// Runs a job's lists of segments through accumulate(holds, list, sum) and store(frame, sum).
//
// With Winograd, the first kFrames lists are the inner passes, which are mixed in registers. Then
// each output frame takes a list of its own on top: the outer passes for the first and the last,
// and any skip. So it needs no more accumulators than the frames it makes.
template <int kFrames, int kSize, class Accumulate, class Store>
HALO_DEVICE void run_job(const ConvParams& p, Accumulate accumulate, Store store) {
  float sums[kFrames][kSize];
  HALO_UNROLL for (int f = 0; f < kFrames; ++f) {
    HALO_UNROLL for (int i = 0; i < kSize; ++i) sums[f][i] = 0;
    accumulate(HoldsTag<kFrames == 1 ? kAnyTaps : kWinogradPass>{}, f, sums[f]);
  }
  if constexpr (kFrames == 1) {
    store(0, sums[0]);
  } else {
    HALO_UNROLL for (int i = 0; i < kSize; ++i) {
      butterfly_in_place(sums[0][i], sums[1][i]);
      if constexpr (kFrames == 4) {
        butterfly_in_place(sums[2][i], sums[3][i]);
        combine_in_place(sums[0][i], sums[2][i], p.mix[0], p.mix[1]);
        sums[1][i] *= p.mix[2], sums[3][i] *= p.mix[3];
        combine_in_place(sums[1][i], sums[3][i], p.mix[0], p.mix[1]);
      }
    }
    HALO_UNROLL for (int f = 0; f < kFrames; ++f) pin_registers(sums[f]);
    HALO_UNROLL for (int f = 0; f < kFrames; ++f) {
      if (f == 0 || f == kFrames - 1)
        accumulate(HoldsTag<kWinogradPassOrSkip>{}, kFrames + f, sums[f]);
      else
        accumulate(HoldsTag<kSkip>{}, kFrames + f, sums[f]);
      store(f, sums[f]);
    }
  }
}

}  // namespace halo
