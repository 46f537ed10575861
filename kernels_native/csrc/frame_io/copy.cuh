// Several small copies in one launch: the rows that one band of a frame hands to the next.
#pragma once
#include "ptx/math.cuh"

namespace halo {

struct CopyParams {
  u64 outputs[16];
  u64 inputs[16];
  i64 bytes[16];  // multiples of 16, as the addresses are
};

struct Copy {
  using Params = CopyParams;
  static constexpr int kThreads = 256, kMinBlocks = 4, kVectors = 4;
  static constexpr int kBlockBytes = kThreads * kVectors * sizeof(Vector);

  HALO_DEVICE static void run(const Params& p) {
    const i64 first = 16 * (i64(blockIdx.x) * kVectors * kThreads + threadIdx.x);
    Vector vectors[kVectors];
    HALO_UNROLL for (int n = 0; n < kVectors; ++n) {
      const i64 at = first + 16 * kThreads * n;
      vectors[n] = load_vector(p.inputs[blockIdx.y] + at, at < p.bytes[blockIdx.y]);
    }
    HALO_UNROLL for (int n = 0; n < kVectors; ++n) {
      const i64 at = first + 16 * kThreads * n;
      store_vector(p.outputs[blockIdx.y] + at, vectors[n], at < p.bytes[blockIdx.y]);
    }
  }
};

}  // namespace halo
