// The convolution's implicit GEMM (params.cuh) on mma.sync and cp.async, for sm_80 and later,
// within 99 KB of shared memory.
//
// Eight warps each own kRows / 8 rows of 16 pixels and all kChannels outputs. A stage is one
// 32-channel chunk: the tile's pixels with their border, and every tap's weights. One stage loads
// while the other computes. A pixel row is read from shared memory once for all three tap rows,
// which is why a narrow, tall tile keeps the tensor cores fed; it also fits every model's widths.
//
// With kFp16Accumulate, a stage (at most 288 products) is summed in fp16 and then added into fp32,
// so the error does not grow with the depth of the reduction.
#pragma once
#include "conv/epilogue.cuh"
#include "conv/winograd.cuh"
#include "ptx/sm80.cuh"

namespace halo {

template <int kChannels, int kRows, int kWinogradM, bool kFp16Accumulate>
struct ConvMma {
  using Params = ConvParams;
  static constexpr int kThreads = 256, kMinBlocks = 1;
  static constexpr int kWarpRows = kRows / 8;
  static constexpr int kTapBytes = kChannels * kChunkBytes;
  using Epilogue = ConvEpilogue<kChannels, kWarpRows, 1, 0, 8, kWinogradM == 1>;
  using Sum = float[Epilogue::kSize];

  // Pixels are 64 bytes apart; this spreads eight neighbours' pieces over all banks.
  HALO_DEVICE static u32 swizzled(int column, int piece) {
    return column * kChunkBytes + (piece ^ (column >> 1 & 3)) * 16;
  }

  HALO_DEVICE static void load(const Params& p, const ConvTile& tile, const ConvSegment& segment,
                               int chunk, u32 stage) {
    const int thread = fresh_thread_index();
    const int pieces = segment.rows * segment.columns * (kTapBytes / 16);
    const u64 weights =
        segment.weights + u64(tile.channel_tile) * segment.tile_pitch + 16 * (chunk * pieces);
    HALO_NO_UNROLL for (int i = thread; i < pieces; i += kThreads)
      copy_async(stage + p.pixel_stage_bytes + 16 * i, weights + 16 * i, true);

    // A thread keeps its column and piece, and takes every third row.
    constexpr int kRowPieces = 4 * kBoxColumns;
    const int first_row = thread / kRowPieces, column = thread % kRowPieces / 4;
    if (first_row >= 3) return;
    const ConvSource& source = p.sources[segment.source];
    const int channel = chunk * kChunk + thread % 4 * 8;
    const int x = (tile.x + column) * source.step_x + segment.x;
    const u32 height = u32(x) < u32(source.width) && channel < source.channels ? source.height : 0;
    int y = (tile.y + first_row) * source.step_y + segment.y;
    u64 from = source.base + (i64(segment.frame) << source.frame_shift) +
               source.layout.offset(y, x) + 2 * channel;
    const i64 advance = 3 * source.step_y * source.layout.row_stride;
    const u32 to = stage + first_row * kBoxRowBytes + swizzled(column, thread % 4);
    const int rows = kRows + segment.rows - 1 - first_row;
    HALO_UNROLL for (int row = 0; row < kRows + 2; row += 3) {
      if (row + 2 < kRows || row < rows) copy_async(to + row * kBoxRowBytes, from, u32(y) < height);
      from += advance;
      y += 3 * source.step_y;
    }
  }

  // Calls multiply(row, channel octet, pixels, weights, weights) for every product of a stage.
  template <int kTapRows, class Multiply>
  HALO_DEVICE static void sweep(const Params& p, u32 stage, int columns, Multiply multiply) {
    const int lane = threadIdx.x % 32;
    const u32 rows = stage + threadIdx.x / 32 * kWarpRows * kBoxRowBytes;
    u32 weights = stage + p.pixel_stage_bytes +
                  ((lane >> 3 & 1) * kChannels + (lane >> 4) * 8 + lane % 8) * 16;
    HALO_NO_UNROLL for (int dx = 0; dx < columns; ++dx, weights += kTapRows * kTapBytes) {
      HALO_UNROLL for (int k_step = 0; k_step < 2; ++k_step) {
        const u32 pixels = rows + swizzled(lane % 16 + dx, 2 * k_step + lane / 16);
        u32 a[kWarpRows + kTapRows - 1][4];
        HALO_UNROLL for (int dy = 0; dy < kTapRows; ++dy) {
          HALO_UNROLL for (int row = dy ? kWarpRows - 1 + dy : 0; row < kWarpRows + dy; ++row)
            load_matrices(pixels + row * kBoxRowBytes, a[row]);
          HALO_UNROLL for (int octet = 0; octet < kChannels / 8; octet += 2) {
            u32 b[4];
            load_matrices(weights + dy * kTapBytes + k_step * (kTapBytes / 2) + octet * 128, b);
            HALO_UNROLL for (int row = 0; row < kWarpRows; ++row) {
              multiply(row * (kChannels / 8) + octet, a[row + dy], b[0], b[1]);
              multiply(row * (kChannels / 8) + octet + 1, a[row + dy], b[2], b[3]);
            }
          }
        }
      }
    }
  }

  template <int kTapRows, bool kIsBFloat>
  HALO_DEVICE static void add_in_float(const Params& p, u32 stage, int columns, Sum& sum) {
    sweep<kTapRows>(p, stage, columns, [&](int i, const u32(&a)[4], u32 b0, u32 b1) {
      mma_float<kIsBFloat>(sum[4 * i], sum[4 * i + 1], sum[4 * i + 2], sum[4 * i + 3], a, b0, b1);
    });
  }

  template <int kTapRows>
  HALO_DEVICE static void add_in_half(const Params& p, u32 stage, int columns, Sum& sum) {
    u32 run[Epilogue::kSize / 2] = {};
    sweep<kTapRows>(p, stage, columns, [&](int i, const u32(&a)[4], u32 b0, u32 b1) {
      mma_half(run[2 * i], run[2 * i + 1], a, b0, b1);
    });
    HALO_UNROLL for (int i = 0; i < Epilogue::kSize / 2; ++i) {
      float low, high;
      unpack_pair<false>(run[i], low, high);
      sum[2 * i] += low;
      sum[2 * i + 1] += high;
    }
  }

  HALO_DEVICE static void run(const Params& p) {
    extern __shared__ __align__(128) u8 shared[];
    const ConvTile tile(p, blockIdx.x, kRows, 1, 0);
    const ConvJob& job = p.jobs[tile.job];
    auto epilogue = [&] {
      const int thread = fresh_thread_index(), warp = thread / 32;
      return Epilogue{thread, tile.y + warp * kWarpRows, tile.x + thread % 32 / 4,
                      tile.channel_tile * kChannels, tile.pixel_tile * kTileWarps + warp};
    };
    const int last = job.phase_begin[phase_count(kWinogradM)];
    const u32 base = shared_address(shared);
    const u32 both = 2 * base + p.pixel_stage_bytes + p.weight_stage_bytes;
    u32 stage = base;
    if (job.phase_begin[0] < last) load(p, tile, p.segments[job.phase_begin[0]], 0, stage);

    auto accumulate = [&](auto kinds, int phase, Sum& sum) {
      if (phase == kWinogradM - 1) {
        HALO_NO_UNROLL for (int f = 0; f < kWinogradM; ++f) epilogue().prefetch(p, job.residual[f]);
      }
      HALO_NO_UNROLL for (int s = job.phase_begin[phase]; s < job.phase_begin[phase + 1]; ++s) {
        const ConvSegment& segment = p.segments[s];
        HALO_NO_UNROLL for (int chunk = 1; chunk <= segment.chunks; ++chunk) {
          wait_for_copies();
          __syncthreads();
          const bool onward = chunk == segment.chunks;
          if (s + onward < last)
            load(p, tile, p.segments[s + onward], onward ? 0 : chunk, both - stage);
          with_taps<decltype(kinds)::value>(segment, [&](auto taps) {
            using Shape = decltype(taps);
            // One row of taps may be a skip, whose operands are unbounded: that keeps fp32.
            if constexpr (kFp16Accumulate && Shape::kRows > 1 && !Shape::kIsBFloat)
              add_in_half<Shape::kRows>(p, stage, segment.columns, sum);
            else
              add_in_float<Shape::kRows, Shape::kIsBFloat>(p, stage, segment.columns, sum);
          });
          stage = both - stage;
        }
      }
    };
    run_job<kWinogradM, Epilogue::kSize>(p, accumulate, [&](int turn, Sum& sum) {
      Epilogue::store(p, job, frame_at(kWinogradM, turn), false, epilogue, sum);
    });
  }
};

}  // namespace halo
