// What both convolution back ends are asked to do, and the order in which they do it.
//
// A launch is a list of jobs that share their sizes. A job makes one, two or four output frames
// from segments; a segment is one input frame under one 2-D filter of up to 3x3 taps. Temporal
// taps, Winograd passes, the parity planes of a strided convolution, the phases of a folded
// upsample and 1x1 skips are all just segments, so the kernels know none of them by name.
//
// Frames are [H, W, C] with contiguous channels. Weights are packed as their shared-memory image,
// [channel tile][32-channel chunk][tap column][tap row][8-channel group][output channel][8].
// _conv_launch.py mirrors these structs.
#pragma once
#include "common.cuh"

namespace halo {

constexpr int kChunk = 32;  // input channels a pipeline stage
constexpr int kChunkBytes = 2 * kChunk;
constexpr int kTileColumns = 16;
constexpr int kBoxColumns = kTileColumns + 2;  // a tile's pixels and their border
constexpr int kBoxRowBytes = kBoxColumns * kChunkBytes;

struct ConvSource {
  u64 base;
  FrameLayout layout;
  i32 height, width, channels;
  u16 step_y, step_x;
  i32 frame_shift;  // a segment's frame starts at base + (frame << frame_shift)
  i32 box_rows;
};

struct ConvSegment {
  u64 weights;
  u32 tile_pitch;  // bytes from one channel tile's weights to the next
  i32 frame;
  i8 y, x;  // the input pixel under the first tap of output pixel (0, 0)
  u8 rows, columns;
  u8 source, dtype;
  u16 chunks;
};

struct ConvJob {
  // fp32 rows of padded channels: scale, bias, then what the bias changes by on edge_y, on edge_x
  // and on both.
  u64 affine;
  u64 out[4];  // zero where a frame is not wanted
  u64 residual[4];
  u64 stats[4];
  i32 edge_y, edge_x;
  u8 list_begin[16];  // list i is the segments [list_begin[i], list_begin[i + 1])
};

struct ConvParams {
  TensorMap maps[2];
  ConvSource sources[2];
  FrameLayout out, residual;
  i32 height, width, channels;
  i32 job_count, channel_tiles, column_tiles, pixel_tiles;
  i32 stats_pitch;
  float mix[4];  // for F(4,3) at 0, +-a, +-b and infinity: a^2, b^2 - a^2, a, b
  i32 pixel_stages, pixel_stage_bytes, weight_stages, weight_stage_bytes;
  i32 cluster, stagger_cycles;
  ConvJob jobs[16];
  ConvSegment segments[62];
};
static_assert(sizeof(ConvSource) == 48 && sizeof(ConvSegment) == 24 && sizeof(ConvJob) == 128);
static_assert(sizeof(ConvParams) == 4032, "_conv_launch.py packs this layout");

// Channel tiles vary fastest, then jobs: blocks that run together share their pixels in L2.
struct ConvTile {
  int channel_tile, job, pixel_tile, y, x;

  HALO_DEVICE ConvTile(const ConvParams& p, u32 index, int rows, int cluster, int rank) {
    const u32 rest = index / p.channel_tiles;
    channel_tile = index - rest * p.channel_tiles;
    const u32 place = rest / p.job_count;
    job = rest - place * p.job_count;
    pixel_tile = place * cluster + rank;
    const u32 row = u32(pixel_tile) / p.column_tiles;
    y = row * rows;
    x = (pixel_tile - row * p.column_tiles) * kTileColumns;
  }
};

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

// Winograd's output transform, in steps that each work in place: there is no third set of
// registers.
//
// (x, y) becomes (x + y, x - y).
HALO_DEVICE void butterfly(float& x, float& y) {
  asm volatile("add.f32 %0, %0, %1; fma.rn.f32 %1, %1, 0fC0000000, %0;" : "+f"(x), "+f"(y));
}

// x += y, then y = a * x + b * y.
HALO_DEVICE void combine(float& x, float& y, float a, float b) {
  asm volatile("add.f32 %0, %0, %1; mul.f32 %1, %1, %3; fma.rn.f32 %1, %0, %2, %1;"
               : "+f"(x), "+f"(y)
               : "f"(a), "f"(b));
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
      butterfly(sums[0][i], sums[1][i]);
      if constexpr (kFrames == 4) {
        butterfly(sums[2][i], sums[3][i]);
        combine(sums[0][i], sums[2][i], p.mix[0], p.mix[1]);
        sums[1][i] *= p.mix[2], sums[3][i] *= p.mix[3];
        combine(sums[1][i], sums[3][i], p.mix[0], p.mix[1]);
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
