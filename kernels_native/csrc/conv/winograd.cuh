// The order in which a job's segments are summed, and Winograd's output transform between them.
#pragma once
#include "conv/params.cuh"
#include "ptx/math.cuh"

namespace halo {

HALO_DEVICE constexpr int phase_count(int m) { return m == 1 ? 1 : 2 * m; }

// What a phase may hold, so that only those main loops are compiled for it.
enum SegmentKinds { kAnyTaps, kWinogradPass, kSkip, kWinogradPassOrSkip };

template <SegmentKinds kValue>
struct KindsTag {
  static constexpr SegmentKinds value = kValue;
};

template <int kRowCount, bool kBFloatOperands>
struct Taps {
  static constexpr int kRows = kRowCount;
  static constexpr bool kIsBFloat = kBFloatOperands;
};

// Calls add(Taps) with the segment's shape as compile-time constants. A Winograd pass is always
// three rows of fp16 taps, and a skip one row.
template <SegmentKinds kKinds, class Add>
HALO_DEVICE void with_taps(const ConvSegment& segment, Add add) {
  const bool bfloat = segment.dtype == kBFloat;
  if constexpr (kKinds == kWinogradPass) {
    add(Taps<3, false>{});
  } else if constexpr (kKinds == kSkip) {
    bfloat ? add(Taps<1, true>{}) : add(Taps<1, false>{});
  } else if constexpr (kKinds == kWinogradPassOrSkip) {
    segment.rows == 3 ? add(Taps<3, false>{}) : with_taps<kSkip>(segment, add);
  } else if (segment.rows == 3) {
    bfloat ? add(Taps<3, true>{}) : add(Taps<3, false>{});
  } else if (segment.rows == 2) {
    bfloat ? add(Taps<2, true>{}) : add(Taps<2, false>{});
  } else {
    with_taps<kSkip>(segment, add);
  }
}

// Runs a job's phases through accumulate(kinds, phase, sum) and store(frame, sum).
//
// F(m,3) has m + 2 passes, at the points 0, +-a, (+-b,) and infinity. Output frame j is the sum of
// point^j * pass, where the pass at 0 reaches only the first frame and that at infinity only the
// last. With s and d for the sum and the difference of the passes at a pair of points:
//
//   F(2,3), a = 1:  s, d
//   F(4,3):         s_a + s_b,  a d_a + b d_b,  a^2 s_a + b^2 s_b,  a^3 d_a + b^3 d_b
//
// So the first m phases are the inner passes, which are then combined in place, using
// a^2 x + b^2 y = a^2 (x + y) + (b^2 - a^2) y. Each frame then takes a phase of its own on top: an
// outer pass for the first and the last, and any skip. That needs only m sets of accumulators.
template <int kWinogradM, int kSize, class Accumulate, class Store>
HALO_DEVICE void run_job(const ConvParams& p, Accumulate accumulate, Store store) {
  float sums[kWinogradM][kSize];
  HALO_UNROLL for (int f = 0; f < kWinogradM; ++f) {
    HALO_UNROLL for (int i = 0; i < kSize; ++i) sums[f][i] = 0;
    accumulate(KindsTag<kWinogradM == 1 ? kAnyTaps : kWinogradPass>{}, f, sums[f]);
  }
  if constexpr (kWinogradM == 1) {
    store(0, sums[0]);
  } else {
    HALO_UNROLL for (int i = 0; i < kSize; ++i) {
      butterfly_in_place(sums[0][i], sums[1][i]);
      if constexpr (kWinogradM == 4) {
        butterfly_in_place(sums[2][i], sums[3][i]);
        combine_in_place(sums[0][i], sums[2][i], p.mix[0], p.mix[1]);
        sums[1][i] *= p.mix[2], sums[3][i] *= p.mix[3];
        combine_in_place(sums[1][i], sums[3][i], p.mix[0], p.mix[1]);
      }
    }
    HALO_UNROLL for (int f = 0; f < kWinogradM; ++f) pin_registers(sums[f]);
    HALO_UNROLL for (int f = 0; f < kWinogradM; ++f) {
      if (f == 0 || f == kWinogradM - 1)
        accumulate(KindsTag<kWinogradPassOrSkip>{}, kWinogradM + f, sums[f]);
      else
        accumulate(KindsTag<kSkip>{}, kWinogradM + f, sums[f]);
      store(f, sums[f]);
    }
  }
}

}  // namespace halo
