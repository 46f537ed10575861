// GroupNorm statistics, in two steps and a fixed order, without atomics.
//
// Partial results are fp32 [unit of channels][slot][sum, sum of squares], each over a short run of
// pixels. They come from StatsPartial or from a convolution's epilogue. StatsFinish adds them in
// fp64, so a mean hundreds of times the deviation still leaves the variance intact.
#pragma once
#include "elements.cuh"

namespace halo {

struct StatsPartialParams {
  FrameLayout layout;
  i32 height, width, channels;
  i32 unit;   // channels a unit: 1 or 4
  i32 pitch;  // slots a unit; this launch fills two a block
  i32 rows;   // rows a block
  u64 inputs[48];
  u64 partials[48];
};

struct StatsPartial {
  using Params = StatsPartialParams;
  static constexpr int kThreads = 256, kMinBlocks = 3;

  HALO_DEVICE static void run(const Params& p) {
    __shared__ double moments[16][kThreads];
    const int lanes = p.channels / 8, pixels = blockDim.x / lanes;
    const int pixel = threadIdx.x / lanes, lane = threadIdx.x - pixel * lanes;
    const int x = blockIdx.x * pixels + pixel, top = blockIdx.y * p.rows;
    const int bottom = x < p.width ? min(top + p.rows, p.height) : top;
    const u64 column = p.inputs[blockIdx.z] + p.layout.offset(0, x) + 16 * lane;

    // Squares of 16-bit values near a large mean would all round the same way, so a thread sums
    // differences from its first value.
    float pivots[8], sums[8] = {}, squares[8] = {};
    unpack(load_vector(column + p.layout.offset(top, 0), top < bottom), p.layout.dtype, pivots);
    for (int y = top + 1; y < bottom; y += 4) {
      Vector vectors[4];
      HALO_UNROLL for (int n = 0; n < 4; ++n)
        vectors[n] = load_vector(column + p.layout.offset(y + n, 0), y + n < bottom);
      HALO_UNROLL for (int n = 0; n < 4; ++n) {
        float values[8];
        unpack(vectors[n], p.layout.dtype, values);
        HALO_UNROLL for (int i = 0; i < 8; ++i) {
          const float difference = y + n < bottom ? values[i] - pivots[i] : 0;
          sums[i] += difference, squares[i] = fmaf(difference, difference, squares[i]);
        }
      }
    }
    HALO_UNROLL for (int i = 0; i < 8; ++i) {
      const double pivot = pivots[i], sum = sums[i] + pivot * (bottom - top);
      moments[2 * i][threadIdx.x] = sum;
      moments[2 * i + 1][threadIdx.x] = squares[i] + pivot * (sum + sums[i]);
    }
    __syncthreads();

    // Two slots a block: each total, and what fp32 leaves of it.
    float* partials = reinterpret_cast<float*>(p.partials[blockIdx.z]);
    const int slot = 2 * (blockIdx.y * gridDim.x + blockIdx.x);
    for (int task = threadIdx.x; task < 2 * p.channels / p.unit; task += blockDim.x) {
      const int unit = task / 2, which = task % 2;
      double total = 0;
      for (int channel = unit * p.unit; channel < (unit + 1) * p.unit; ++channel) {
        for (int n = 0; n < pixels; ++n)
          total += moments[channel % 8 * 2 + which][n * lanes + channel / 8];
      }
      float* to = partials + (i64(unit) * p.pitch + slot) * 2 + which;
      to[0] = total;
      to[2] = total - float(total);
    }
  }
};

struct StatsFinishParams {
  double inverse_count;  // of the values in a group
  i32 run;               // partial results a group
  float eps;
  u64 partials[48];
  u64 stats[48];  // fp32 [groups][mean, 1 / deviation]
};

// One block a group and frame.
struct StatsFinish {
  using Params = StatsFinishParams;
  static constexpr int kThreads = 1024, kMinBlocks = 1;

  HALO_DEVICE static void add_across_warp(double& sum, double& square) {
    HALO_UNROLL for (int step = 16; step; step /= 2) {
      sum += __shfl_xor_sync(kFullWarp, sum, step);
      square += __shfl_xor_sync(kFullWarp, square, step);
    }
  }

  HALO_DEVICE static void run(const Params& p) {
    __shared__ double warps[2][32];
    const float2* partials =
        reinterpret_cast<const float2*>(p.partials[blockIdx.y]) + i64(blockIdx.x) * p.run;
    double sum = 0, square = 0;
    for (int first = threadIdx.x; first < p.run; first += 8 * kThreads) {
      float2 parts[8];
      HALO_UNROLL for (int n = 0; n < 8; ++n) {
        const int at = first + n * kThreads;
        parts[n] = at < p.run ? partials[at] : make_float2(0, 0);
      }
      HALO_UNROLL for (int n = 0; n < 8; ++n) sum += parts[n].x, square += parts[n].y;
    }
    add_across_warp(sum, square);
    if (threadIdx.x % 32 == 0)
      warps[0][threadIdx.x / 32] = sum, warps[1][threadIdx.x / 32] = square;
    __syncthreads();
    if (threadIdx.x >= 32) return;
    sum = warps[0][threadIdx.x], square = warps[1][threadIdx.x];
    add_across_warp(sum, square);
    if (threadIdx.x) return;
    const double mean = sum * p.inverse_count;
    const double variance = square * p.inverse_count - mean * mean;
    const float deviation = sqrtf(float(variance < 0 ? 0 : variance) + p.eps);
    reinterpret_cast<float2*>(p.stats[blockIdx.y])[blockIdx.x] = make_float2(mean, 1 / deviation);
  }
};

}  // namespace halo
