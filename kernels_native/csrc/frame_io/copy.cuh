// Several small copies in one launch: the rows that one band of a frame hands to the next.
#pragma once
#include "ptx/math.cuh"

namespace halo {

struct CopyParams {
  u64 to[16];
  u64 from[16];
  i64 bytes[16];  // multiples of 16, as the addresses are
};
static_assert(sizeof(CopyParams) == 384, "_ends_launch.py packs this layout");

struct Copy {
  using Params = CopyParams;
  static constexpr int kThreads = 256, kMinBlocks = 4, kVectors = 4;

  HALO_DEVICE static void run(const Params& p) {
    const i64 first = 16 * (i64(blockIdx.x) * kVectors * kThreads + threadIdx.x);
    Vector vectors[kVectors];
    HALO_UNROLL for (int n = 0; n < kVectors; ++n) {
      const i64 at = first + 16 * kThreads * n;
      vectors[n] = load_vector(p.from[blockIdx.y] + at, at < p.bytes[blockIdx.y]);
    }
    HALO_UNROLL for (int n = 0; n < kVectors; ++n) {
      const i64 at = first + 16 * kThreads * n;
      store_vector(p.to[blockIdx.y] + at, vectors[n], at < p.bytes[blockIdx.y]);
    }
  }
};

}  // namespace halo
