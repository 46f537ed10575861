// The mma convolution's ring of stages in shared memory, and the copies that fill it.
//
// The copies run ahead of the products through a job's segments, into the stage that was used last.
#pragma once
#include "conv/params.cuh"
#include "ptx/math.cuh"
#include "ptx/sm80.cuh"

namespace halo {

// kFourRows: whether three rows of taps are packed as the four of Winograd's F(2,3).
template <int kChannels, int kRows, int kDepth, int kThreads, bool kFourRows, int kColumns>
struct ConvRing {
  static constexpr int kMaxStages = 4;
  static constexpr int kPieces = kDepth / 8;  // of 16 bytes, in a pixel
  static constexpr int kRowPieces = kPieces * (kTileColumns + kColumns - 1);
  static constexpr int kRowBytes = 16 * kRowPieces;
  static constexpr int kTapPieces = kPieces * kChannels, kTapBytes = 16 * kTapPieces;
  // A thread keeps its column and piece, and takes one row in each sweep.
  static constexpr int kSweepRows = kThreads / kRowPieces;
  static constexpr int kPixelSweeps = (kRows + 2 + kSweepRows - 1) / kSweepRows;
  static constexpr int kWeightPieces = (3 + kFourRows) * kColumns * kTapPieces;
  static constexpr int kWeightSweeps = (kWeightPieces + kThreads - 1) / kThreads;
  static constexpr int kParts = kChunk / kDepth;  // stages in a packed chunk
  static_assert(kPixelSweeps <= 16 && (kParts == 1 || kThreads % kTapPieces == 0));

  u32 stage;    // the one that is being multiplied
  u32 filling;  // the one that the copies go to
  u32 first;

  // What is copied next. The thread's own share is in the addresses.
  int segment, last_segment, stages_left, weight_bytes;
  int channels_left, weights_left;  // from this thread's first on, in channels and in pieces
  u64 pixels, weights;
  i64 sweep_stride;
  u32 sweeps;  // bit i: sweep i's pixel is in the frame; bit 16 + i: it is in the stage
  u32 pixel_offset, weight_offset;

  // Spreads the same piece of eight neighbouring pixels over all banks.
  HALO_DEVICE static u32 swizzled(int column, int piece) {
    return (column * kPieces + (piece ^ (column * kPieces / 8 % kPieces))) * 16;
  }

  // Returns when the first stage has landed.
  HALO_DEVICE ConvRing(const ConvParams& p, const ConvTile& tile, u32 base, int begin, int end)
      : stage(base), filling(base), first(base), segment(begin), last_segment(end) {
    const int thread = threadIdx.x;
    pixel_offset = thread / kRowPieces * kRowBytes +
                   swizzled(thread % kRowPieces / kPieces, thread % kPieces);
    weight_offset = p.pixel_stage_bytes + 16 * thread;
    aim(p, tile);
    HALO_NO_UNROLL for (int i = 1; i < p.pixel_stages; ++i) {
      copy();
      advance(p, tile);
      filling += p.pixel_stage_bytes + p.weight_stage_bytes;
    }
    wait(p);
  }

  // The sweeps that it takes to pass so many rows, one or two apart, as a mask.
  HALO_DEVICE static u32 sweeps_over(int rows, int step) {
    const u32 count = u32(max(rows, 0) + kSweepRows * step - 1) >> step - 1;
    return (1u << min(count / kSweepRows, 16u)) - 1;
  }

  HALO_DEVICE void aim(const ConvParams& p, const ConvTile& tile) {
    sweeps = weights_left = stages_left = 0;
    if (segment >= last_segment) return;
    const int thread = fresh_thread_index();
    const ConvSegment& s = p.segments[segment];
    const ConvSource& source = p.sources[s.source];
    stages_left = s.chunks * kParts;
    weight_bytes = (s.rows + (kFourRows && s.rows == 3)) * s.columns * kTapBytes;
    weights_left = weight_bytes / 16 - thread;
    weights = s.weights + u64(tile.channel_tile) * s.tile_pitch +
              16 * u32(thread + thread / kTapPieces * kTapPieces * (kParts - 1));

    const int row = thread / kRowPieces, column = thread % kRowPieces / kPieces;
    const int x = (tile.x + column) * source.step_x + s.x;
    const int y = (tile.y + row) * source.step_y + s.y, channel = thread % kPieces * 8;
    channels_left = source.channels - channel;
    pixels = source.base + (i64(s.frame) << source.frame_shift) + source.layout.offset(y, x) +
             2 * channel;
    sweep_stride = kSweepRows * source.step_y * source.layout.row_stride;
    const bool copies = (row < kSweepRows) & (column < kTileColumns + s.columns - 1);
    const int below = u32(x) < u32(source.width) ? source.height - y : 0;
    sweeps = sweeps_over(copies ? kRows + s.rows - 1 - row : 0, 1) << 16 |
             (sweeps_over(below, source.step_y) & ~sweeps_over(-y, source.step_y));
  }

  // Issues one of `shares` equal shares of a stage's copies. The pixels go first: they come from
  // further away.
  HALO_DEVICE void copy(int share = 0, int shares = 1) const {
    constexpr int kSweeps = kPixelSweeps + kWeightSweeps;
    const u32 real = channels_left > 0 ? sweeps : 0;
    HALO_UNROLL for (int i = 0; i < kPixelSweeps; ++i) {
      if (i * shares / kSweeps != share) continue;
      const int bit = (i + 1) * kSweepRows <= kRows ? 0 : i;
      copy_async_if(sweeps & 0x10000 << bit, filling + pixel_offset + i * kSweepRows * kRowBytes,
                    pixels + i * sweep_stride, real & 1 << i);
    }
    HALO_UNROLL for (int i = 0; i < kWeightSweeps; ++i) {
      if ((kPixelSweeps + i) * shares / kSweeps != share) continue;
      copy_async_if(weights_left > i * kThreads, filling + weight_offset + 16 * i * kThreads,
                    weights + 16 * i * kThreads * kParts, true);
    }
  }

  // The size, place, source and depth that end a segment's struct.
  HALO_DEVICE static u64 geometry(const ConvSegment& s) {
    static_assert(sizeof(ConvSegment) == 3 * sizeof(u64));
    return reinterpret_cast<const u64*>(&s)[2];
  }

  HALO_DEVICE void advance(const ConvParams& p, const ConvTile& tile) {
    commit_copy_group();
    pixels += 2 * kDepth, channels_left -= kDepth;
    // Half a chunk is the first or the second half of each of its taps.
    weights += u32(kParts == 1       ? weight_bytes
                   : stages_left % 2 ? 2 * weight_bytes - kTapBytes
                                     : kTapBytes);
    if (--stages_left > 0) return;
    // No warp multiplies meanwhile, so the usual case, another frame, has a short cut.
    const bool goes_on = ++segment < last_segment;
    const ConvSegment &done = p.segments[goes_on ? segment - 1 : 0], &s = (&done)[1];
    if (!goes_on || geometry(s) != geometry(done)) return aim(p, tile);
    stages_left = s.chunks * kParts;
    channels_left += stages_left * kDepth;
    pixels += (i64(s.frame - done.frame) << p.sources[s.source].frame_shift) -
              s.chunks * kChunkBytes;
    weights += s.weights - done.weights - u32(stages_left * weight_bytes);
  }

  HALO_DEVICE static void wait(const ConvParams& p) {
    if (p.pixel_stages == 2) wait_for_copy_groups<0>();
    if (p.pixel_stages == 3) wait_for_copy_groups<1>();
    wait_for_copy_groups<kMaxStages - 2>();
    __syncthreads();
  }

  // Once a stage's copies are all issued, and this warp has read all of `stage`.
  HALO_DEVICE void turn(const ConvParams& p, const ConvTile& tile) {
    advance(p, tile);
    const u32 bytes = p.pixel_stage_bytes + p.weight_stage_bytes;
    filling = stage;
    stage = stage + bytes == first + p.pixel_stages * bytes ? first : stage + bytes;
    wait(p);
  }
};

}  // namespace halo
