// The order in which a job's segments are summed, and Winograd's output transform between them.
#pragma once
#include "conv/params.cuh"
#include "ptx/math.cuh"

namespace halo {

HALO_DEVICE constexpr int phase_count(int m) { return m == 1 ? 1 : 2 * m; }

// The frames leave in this order: the inner ones first, so that an outer pass lies between each of
// the other epilogues and the one before.
HALO_DEVICE constexpr int frame_at(int m, int turn) { return m == 4 && turn < 3 ? 2 - turn : turn; }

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
template <int kWinogradM, int kSize>
HALO_DEVICE void mix_passes(const ConvParams& p, float (&sums)[kWinogradM][kSize]) {
  HALO_UNROLL for (int i = 0; i < kSize; ++i) {
    butterfly_in_place(sums[0][i], sums[1][i]);
    if constexpr (kWinogradM == 4) {
      butterfly_in_place(sums[2][i], sums[3][i]);
      combine_in_place(sums[0][i], sums[2][i], p.mix[0], p.mix[1]);
      sums[1][i] *= p.mix[2], sums[3][i] *= p.mix[3];
      combine_in_place(sums[1][i], sums[3][i], p.mix[0], p.mix[1]);
    }
  }
}

// Runs a job's phases through accumulate(kinds, phase, sum) and store(turn, sum).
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
    mix_passes(p, sums);
    HALO_UNROLL for (int f = 0; f < kWinogradM; ++f) pin_registers(sums[f]);
    HALO_UNROLL for (int turn = 0; turn < kWinogradM; ++turn) {
      const int f = frame_at(kWinogradM, turn);
      if (f == 0 || f == kWinogradM - 1)
        accumulate(KindsTag<kWinogradPassOrSkip>{}, kWinogradM + turn, sums[f]);
      else
        accumulate(KindsTag<kSkip>{}, kWinogradM + turn, sums[f]);
      store(turn, sums[f]);
    }
  }
}

// As run_job, with loops in place of most of its copies of `accumulate`: each set of sums is moved
// to where the loop works. A long main loop then takes a third of the time to compile.
template <int kWinogradM, int kSize, class Accumulate, class Store>
HALO_DEVICE void run_job_in_loops(const ConvParams& p, Accumulate accumulate, Store store) {
  constexpr int kLast = kWinogradM - 1;
  constexpr int kFirstOut = frame_at(kWinogradM, 0), kSecondOut = frame_at(kWinogradM, 1);
  float sums[kWinogradM][kSize] = {};
  // Given `now == then`, the compiler would index by `now`, and put the sums on the stack.
  auto move_if = [&](int now, int then, int from, int to) {
    if (!(opaque(1 << now) >> then & 1)) return;
    HALO_UNROLL for (int i = 0; i < kSize; ++i) sums[to][i] = sums[from][i];
    pin_registers(sums[to]);
  };
  HALO_NO_UNROLL for (int phase = 0;; ++phase) {
    HALO_UNROLL for (int i = 0; i < kSize; ++i) sums[kLast][i] = 0;
    accumulate(KindsTag<kWinogradPass>{}, phase, sums[kLast]);
    if (phase == kLast) break;
    HALO_UNROLL for (int f = 0; f < kLast; ++f) move_if(phase, f, kLast, f);
  }
  mix_passes(p, sums);
  accumulate(KindsTag<kFirstOut ? kSkip : kWinogradPassOrSkip>{}, kWinogradM, sums[kFirstOut]);
  store(0, sums[kFirstOut]);
  HALO_NO_UNROLL for (int turn = 1; turn < kWinogradM; ++turn) {
    accumulate(KindsTag<kWinogradPassOrSkip>{}, kWinogradM + turn, sums[kSecondOut]);
    store(turn, sums[kSecondOut]);
    HALO_UNROLL for (int next = 2; next < kWinogradM; ++next)
      move_if(turn + 1, next, frame_at(kWinogradM, next), kSecondOut);
  }
}

// F(4,3) in three sets of accumulators, for a tile too wide for four. The odd frames need d_a only
// once frame 2 has left, so until then it waits in shared memory: at `parked`, a thread's own
// place, and every kPitch-th one after it.
template <int kSize, int kPitch, class Parked, class Accumulate, class Store>
HALO_DEVICE void run_wide_job(const ConvParams& p, Parked parked, Accumulate accumulate,
                              Store store) {
  float first[kSize], even[kSize], odd[kSize];
  auto pass = [&](int phase, float (&sum)[kSize]) {
    HALO_UNROLL for (int i = 0; i < kSize; ++i) sum[i] = 0;
    accumulate(KindsTag<kWinogradPass>{}, phase, sum);
  };
  pass(0, first);
  pass(1, even);
  HALO_UNROLL for (int i = 0; i < kSize; ++i) butterfly_in_place(first[i], even[i]);
  float4* place = parked();
  HALO_UNROLL for (int i = 0; i < kSize; i += 4)
    place[i / 4 * kPitch] = make_float4(even[i], even[i + 1], even[i + 2], even[i + 3]);
  pin_registers(first);
  pass(2, even);
  pass(3, odd);
  HALO_UNROLL for (int i = 0; i < kSize; ++i) {
    butterfly_in_place(even[i], odd[i]);
    combine_in_place(first[i], even[i], p.mix[0], p.mix[1]);
  }
  pin_registers(first), pin_registers(even), pin_registers(odd);
  accumulate(KindsTag<kSkip>{}, 4, even);
  store(0, even);

  place = parked();
  HALO_UNROLL for (int i = 0; i < kSize; i += 4) {
    const float4 d = place[i / 4 * kPitch];
    even[i] = d.x, even[i + 1] = d.y, even[i + 2] = d.z, even[i + 3] = d.w;
  }
  HALO_UNROLL for (int i = 0; i < kSize; ++i) {
    even[i] *= p.mix[2], odd[i] *= p.mix[3];
    combine_in_place(even[i], odd[i], p.mix[0], p.mix[1]);
  }
  pin_registers(even), pin_registers(odd);
  accumulate(KindsTag<kSkip>{}, 5, even);
  store(1, even);
  accumulate(KindsTag<kWinogradPassOrSkip>{}, 6, first);
  store(2, first);
  accumulate(KindsTag<kWinogradPassOrSkip>{}, 7, odd);
  store(3, odd);
}

}  // namespace halo
