// What both convolution back ends are asked to do.
//
// A launch is a list of jobs that share their sizes. A job makes one, two or four output frames
// from segments; a segment is one input frame under one 2-D filter of up to 3x3 taps. Temporal
// taps, Winograd passes, the parity planes of a strided convolution, the sub-pixel filters of a
// folded upsample and 1x1 skips are all just segments, so the kernels know none of them by name.
//
// Each job is an implicit GEMM. M is a frame's output pixels, in tiles of some rows by 16 columns;
// N is the output channels; K runs over segments, their 32-channel chunks and their taps. No im2col
// matrix is built: a tap reads the tile's pixels in shared memory at a shifted address.
//
// Frames are [H, W, C] with contiguous channels. Weights are packed as their shared-memory image,
// [channel tile][32-channel chunk][tap column][tap row][8-channel group][output channel][8].
#pragma once
#include "common.cuh"

namespace halo {

constexpr int kChunk = 32;  // input channels a pipeline stage
constexpr int kChunkBytes = 2 * kChunk;
constexpr int kTileColumns = 16;
constexpr int kTileWarps = 8;  // that share a tile, each with a slot of partial statistics
constexpr int kAffineRows = 5;  // of ConvJob::affine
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
  u8 phase_begin[16];  // phase i is the segments [phase_begin[i], phase_begin[i + 1])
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
  ConvSegment segments[52];
};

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

}  // namespace halo
