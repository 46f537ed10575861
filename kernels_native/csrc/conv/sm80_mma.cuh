// The convolution's implicit GEMM (params.cuh) on mma.sync and cp.async, for sm_80 and later,
// within 99 KB of shared memory.
//
// A warp owns kWarpRows rows of 16 pixels and kWarpChannels outputs. A stage is kDepth input
// channels: the tile's pixels with their border, and every tap's weights. The launcher says how
// many stages there are. A pixel row is read from shared memory once for all three tap rows.
//
// Two warps on a scheduler cannot hide much, so each hides its own latencies: operands are read one
// tap ahead of their products, across the barrier too, and a later stage's copies are issued
// between the products.
#pragma once
#include "conv/epilogue.cuh"
#include "conv/sm80_ring.cuh"
#include "conv/winograd.cuh"

namespace halo {

// kHalfSums: a stage (at most 288 products) is summed in fp16 and then added into fp32, so the
// error does not grow with the depth of the reduction.
// kRowWinograd: F(2,3) along rows, for fp16 3x3 filters: four products for two rows, not six.
// kColumns: of a Winograd pass's taps.
template <int kWarpChannels, int kWarpRows, int kWarpsAcross, int kWarpsDown, int kDepth,
          int kWinogradM, bool kHalfSums, bool kRowWinograd, int kBlocks, int kColumns>
struct ConvMma {
  using Params = ConvParams;
  static constexpr int kThreads = 32 * kWarpsAcross * kWarpsDown, kMinBlocks = kBlocks;
  static constexpr int kChannels = kWarpsAcross * kWarpChannels, kRows = kWarpsDown * kWarpRows;
  static constexpr int kOctets = kWarpChannels / 8, kSteps = kDepth / 16;
  using Ring = ConvRing<kChannels, kRows, kDepth, kThreads, kRowWinograd, kColumns>;
  using Epilogue = ConvEpilogue<kWarpChannels, kWarpRows, 1, 0, 8, kWinogradM == 1, kChannels>;
  using Sum = float[Epilogue::kSize];

  // A warp's share of the tile. One that the frame cuts short deals its rows out evenly, so that
  // the tensor cores do no work for the rest.
  struct Rows {
    int first, count;

    HALO_DEVICE Rows(const Params& p, const ConvTile& tile) {
      constexpr int kUnit = kRowWinograd ? 2 : 1;
      const u32 down = fresh_thread_index() / 32 / kWarpsAcross;
      const u32 units = u32(min(p.height - tile.y, kRows) + kUnit - 1) / kUnit;
      first = kUnit * (down * (units / kWarpsDown) + min(down, units % kWarpsDown));
      count = kUnit * ((units + kWarpsDown - 1 - down) / kWarpsDown);
    }
  };

  // Where in a stage this lane's ldmatrix rows lie.
  HALO_DEVICE static u32 pixel_offset(const Rows& rows, int dx) {
    const int lane = fresh_thread_index() % 32;
    return rows.first * Ring::kRowBytes + Ring::swizzled(lane % 16 + dx, lane / 16);
  }

  HALO_DEVICE static u32 weight_offset(const Params& p) {
    const int thread = fresh_thread_index(), lane = thread % 32;
    const int across = thread / 32 % kWarpsAcross;
    const int channel = across * kWarpChannels + lane / 16 * 8 + lane % 8;
    return p.pixel_stage_bytes + (lane / 8 % 2 * kChannels + channel) * 16;
  }

  // A step is 16 channels of the stage.
  HALO_DEVICE static void read_pixels(u32 stage, u32 offset, int step, int row, u32 (&a)[4]) {
    load_matrices(stage + (offset ^ 32 * step) + row * Ring::kRowBytes, a);
  }

  HALO_DEVICE static void read_weights(u32 from, int step, int tap, u32 (&b)[kOctets / 2][4]) {
    HALO_UNROLL for (int i = 0; i < kOctets / 2; ++i)
      load_matrices(from + tap * Ring::kTapBytes + step * 32 * kChannels + i * 256, b[i]);
  }

  template <bool kIsBFloat>
  HALO_DEVICE static void multiply(float* sum, const u32 (&a)[4], const u32* b) {
    mma_float<kIsBFloat>(sum[0], sum[1], sum[2], sum[3], a, b[0], b[1]);
  }

  // F(2,3)'s input transform of rows d[0] to d[3], with the last product's sign turned.
  HALO_DEVICE static void transform(const u32 (*d)[4], int product, u32 (&a)[4]) {
    HALO_UNROLL for (int i = 0; i < 4; ++i)
      a[i] = product == 0   ? subtract_halves(d[0][i], d[2][i])
             : product == 1 ? add_halves(d[1][i], d[2][i])
             : product == 2 ? subtract_halves(d[2][i], d[1][i])
                            : subtract_halves(d[3][i], d[1][i]);
  }

  // Adds a segment of any shape into `sum`. As with add_square, its first stage has landed, and so
  // has the next segment's on return.
  template <bool kIsBFloat>
  HALO_DEVICE static void add_oblong(const Params& p, const ConvTile& tile, Ring& ring,
                                     const ConvSegment& segment, Sum& sum) {
    const Rows rows(p, tile);
    HALO_NO_UNROLL for (int stage = segment.chunks * Ring::kParts; stage > 0; --stage) {
      ring.copy();
      u32 weights = ring.stage + weight_offset(p);
      HALO_NO_UNROLL for (int dx = 0; dx < segment.columns; ++dx) {
        HALO_NO_UNROLL for (int dy = 0; dy < segment.rows; ++dy, weights += Ring::kTapBytes) {
          HALO_UNROLL for (int step = 0; step < kSteps; ++step) {
            u32 a[4], b[kOctets / 2][4];
            read_weights(weights, step, 0, b);
            HALO_UNROLL for (int row = 0; row < kWarpRows; ++row) {
              read_pixels(ring.stage, pixel_offset(rows, dx), step, row + dy, a);
              HALO_UNROLL for (int i = 0; i < kOctets; ++i)
                multiply<kIsBFloat>(sum + 4 * (row * kOctets + i), a, b[i / 2] + i % 2 * 2);
            }
          }
        }
      }
      ring.turn(p, tile);
    }
  }

  // Adds a segment of kSide x kSide taps. A stage is straight-line code: for each column of taps
  // and each step, a turn for each row of taps.
  template <int kSide, bool kIsBFloat>
  HALO_DEVICE static void add_square(const Params& p, const ConvTile& tile, Ring& ring,
                                     const ConvSegment& segment, Sum& sum) {
    // One tap may be a skip, whose operands are unbounded: that keeps fp32.
    constexpr bool kInHalf = kHalfSums && kSide > 1 && !kIsBFloat;
    constexpr bool kTransforms = kRowWinograd && kSide == 3;
    constexpr int kTaps = kSide + kTransforms, kPixelRows = kWarpRows + kSide - 1;
    constexpr int kAcross = kSide == 3 ? kColumns : kSide, kTurns = kAcross * kSteps * kTaps;
    // The copies are spread over a stage's first half, to have the rest to land in.
    constexpr int kShares = kTurns < 8 ? 1 : kTurns / 4;

    const Rows rows(p, tile);
    // By a vote, the compiler knows that a warp agrees. A warp with no row multiplies one anyway.
    bool has[kWarpRows];
    HALO_UNROLL for (int row = 0; row < kWarpRows; ++row)
      has[row] = (row == 0 && !kTransforms) || __any_sync(kFullWarp, row < rows.count);
    u32 pixels[kAcross], a[kPixelRows][4], b[kOctets / 2][4];
    HALO_UNROLL for (int dx = 0; dx < kAcross; ++dx) pixels[dx] = opaque(pixel_offset(rows, dx));
    const u32 weights = opaque(weight_offset(p));
    HALO_UNROLL for (int row = 0; row < (kTransforms ? kPixelRows : kWarpRows); ++row)
      read_pixels(ring.stage, pixels[0], 0, row, a[row]);
    read_weights(ring.stage + weights, 0, 0, b);
    // F(2,3)'s outer products each reach one row, and go into `sum`. These are the inner two.
    Sum inner = {};

    HALO_NO_UNROLL for (int stage = segment.chunks * Ring::kParts; stage > 0; --stage) {
      u32 run[Epilogue::kSize / (kTransforms ? 1 : 2)] = {};
      HALO_UNROLL for (int turn = 0; turn < kTurns; ++turn) {
        const int dy = turn % kTaps, next = (turn + 1) % kTurns, next_dy = next % kTaps;
        const int next_step = next / kTaps % kSteps, next_dx = next / kTaps / kSteps;
        auto read_next = [&](int row) {
          read_pixels(ring.stage, pixels[next_dx], next_step, row, a[row]);
        };
        if (turn % 2 == 0) ring.copy(turn / 2, kShares);
        if (next == 0) ring.turn(p, tile);
        u32 next_b[kOctets / 2][4];
        read_weights(ring.stage + weights, next_step, next_dx * kTaps + next_dy, next_b);

        if constexpr (kTransforms) {
          u32 mixed[kWarpRows / 2][4];
          HALO_UNROLL for (int pair = 0; pair < kWarpRows / 2; ++pair)
            transform(a + 2 * pair, dy, mixed[pair]);
          HALO_UNROLL for (int row = 0; row < kPixelRows && !next_dy; ++row) read_next(row);
          HALO_UNROLL for (int pair = 0; pair < kWarpRows / 2; ++pair) {
            float* to = (dy % 3 ? inner : sum) + (2 * pair + dy / 2) * 4 * kOctets;
            u32* halves = run + (4 * pair + dy) * 2 * kOctets;
            HALO_UNROLL for (int i = 0; i < kOctets; ++i) {
              const u32* octet = b[i / 2] + i % 2 * 2;
              if (!has[2 * pair]) continue;
              if constexpr (kInHalf)
                mma_half(halves[2 * i], halves[2 * i + 1], mixed[pair], octet[0], octet[1]);
              else
                multiply<false>(to + 4 * i, mixed[pair], octet);
            }
          }
        } else {
          // A row's registers take the next step's row as soon as its last products are issued.
          if (next_dy) read_next(kWarpRows + dy);
          HALO_UNROLL for (int row = 0; row < dy && row < kWarpRows && !next_dy; ++row)
            read_next(row);
          HALO_UNROLL for (int row = 0; row < kWarpRows; ++row) {
            HALO_UNROLL for (int n = 0; n < kOctets; ++n) {
              const int i = row % 2 ? kOctets - 1 - n : n, at = row * kOctets + i;
              const u32* octet = b[i / 2] + i % 2 * 2;
              if (!has[row]) continue;
              if constexpr (kInHalf)
                mma_half(run[2 * at], run[2 * at + 1], a[row + dy], octet[0], octet[1]);
              else
                multiply<kIsBFloat>(sum + 4 * at, a[row + dy], octet);
            }
            if (!next_dy && row + dy < kWarpRows) read_next(row + dy);
          }
        }
        HALO_UNROLL for (int i = 0; i < 2 * kOctets; ++i) b[i / 4][i % 4] = next_b[i / 4][i % 4];
      }
      if constexpr (kInHalf && kTransforms) {
        HALO_UNROLL for (int i = 0; i < Epilogue::kSize / 4; ++i) {
          const int pair = i / (2 * kOctets), at = i % (2 * kOctets);
          float products[4][2];
          HALO_UNROLL for (int j = 0; j < 4; ++j)
            unpack_pair<false>(run[(4 * pair + j) * 2 * kOctets + at], products[j][0],
                               products[j][1]);
          HALO_UNROLL for (int j = 0; j < 2; ++j) {
            float* upper = sum + pair * 8 * kOctets + 2 * at + j;
            upper[0] += products[0][j] + products[1][j] + products[2][j];
            upper[4 * kOctets] += products[1][j] - products[2][j] + products[3][j];
          }
        }
      } else if constexpr (kInHalf) {
        HALO_UNROLL for (int i = 0; i < Epilogue::kSize / 2; ++i) {
          float low, high;
          unpack_pair<false>(run[i], low, high);
          sum[2 * i] += low;
          sum[2 * i + 1] += high;
        }
      }
    }

    if constexpr (kTransforms && !kInHalf) {
      HALO_UNROLL for (int i = 0; i < Epilogue::kSize / 2; ++i) {
        const int upper = i + i / (4 * kOctets) * 4 * kOctets, lower = upper + 4 * kOctets;
        sum[upper] += inner[upper] + inner[lower];
        sum[lower] += inner[upper] - inner[lower];
      }
    }
  }

  HALO_DEVICE static void run(const Params& p) {
    extern __shared__ __align__(128) u8 shared[];
    const ConvTile tile(p, blockIdx.x, kRows, 1, 0);
    const ConvJob& job = p.jobs[tile.job];
    auto epilogue = [&] {
      const int thread = fresh_thread_index(), warp = thread / 32, down = warp / kWarpsAcross;
      const Rows rows(p, tile);
      return Epilogue{thread, tile.y + rows.first, tile.x + thread % 32 / 4,
                      tile.channel_tile * kChannels + warp % kWarpsAcross * kWarpChannels,
                      tile.pixel_tile * kWarpsDown + down, rows.count};
    };
    Ring ring(p, tile, shared_address(shared), job.phase_begin[0],
              job.phase_begin[phase_count(kWinogradM)]);

    auto accumulate = [&](auto kinds, int phase, Sum& sum) {
      if (phase == kWinogradM - 1) {
        HALO_NO_UNROLL for (int f = 0; f < kWinogradM; ++f) epilogue().prefetch(p, job.residual[f]);
      }
      HALO_NO_UNROLL for (int s = job.phase_begin[phase]; s < job.phase_begin[phase + 1]; ++s) {
        const ConvSegment& segment = p.segments[s];
        if constexpr (kWinogradM == 1) {
          if (segment.rows != segment.columns) {
            segment.dtype == kBFloat ? add_oblong<true>(p, tile, ring, segment, sum)
                                     : add_oblong<false>(p, tile, ring, segment, sum);
            continue;
          }
        }
        with_taps<decltype(kinds)::value>(segment, [&](auto taps) {
          using Shape = decltype(taps);
          add_square<Shape::kRows, Shape::kIsBFloat>(p, tile, ring, segment, sum);
        });
      }
    };
    auto store = [&](int turn, Sum& sum) {
      Epilogue::store(p, job, frame_at(kWinogradM, turn), false, epilogue, sum);
    };
    if constexpr (kWinogradM == 1) run_job<1, Epilogue::kSize>(p, accumulate, store);
    else run_job_in_loops<kWinogradM, Epilogue::kSize>(p, accumulate, store);
  }
};

}  // namespace halo
