// 3-D neighbourhood attention with heads of 64, on mma.sync: FlashAttention-style, over the box of
// keys that a box of queries reaches.
//
// A line is one row of one frame. A block's queries are 8 * kTiles lines, and each warp has two
// columns of them, so it needs only kWindow + 1 columns of keys. All warps need the same lines of
// keys, which pass through a ring, four lines at a time. With 4 x 4 x 2 queries to a warp and a
// window of 11 x 11 x 11, 57% of the multiply-adds are useful.
//
// The eight keys of a product are two columns of four lines, so a thread's scores all lie on one
// line. Masking by frame and row then takes one test for each query, and none for each score, and
// masking by column touches only the first and the last.
#pragma once
#include "elements.cuh"
#include "ptx/sm80.cuh"

namespace halo {

// Keys are counted from the first that any query sees.
struct WindowAxis {
  i32 queries, window;
  i32 offset;      // from a query to the start of its window, away from the borders
  i32 last_start;  // of any window

  // A place beyond the last query stands for the last.
  HALO_DEVICE int start(int query) const { return max(0, min(query + offset, last_start)); }
};

struct NeighbourhoodParams {
  static constexpr int kQueryFrames = 32, kKeyFrames = 48;
  FrameLayout query_layout, key_layout, out_layout;  // values lie as keys do
  WindowAxis frames, rows, columns;
  i32 column_tiles;
  i32 log2_tile_rows;  // a block's lines are that many rows of each of its frames
  float log2_scale;
  u64 queries[kQueryFrames], outputs[kQueryFrames];
  u64 keys[kKeyFrames], values[kKeyFrames];
};

// kWindow: the most columns of a window. Fewer take a slower path.
// kTiles: a warp's tiles of 16 queries.
template <int kWindow, int kTiles, int kWarps, int kStages, int kBlocks>
struct NeighbourhoodMma {
  using Params = NeighbourhoodParams;
  static constexpr int kThreads = 32 * kWarps, kMinBlocks = kBlocks;
  static constexpr int kLines = 8 * kTiles, kColumns = 2 * kWarps;
  static constexpr int kRows = 2 * kTiles;  // the queries that a thread has a part of
  static constexpr int kSpan = kWindow + 1, kKeyTiles = kSpan / 2;
  static_assert(kKeyTiles % 2 == 0 && kWarps % 4 == 0);

  // A key and its value lie side by side. Their 16-byte chunks are swizzled by the key's place
  // among the eight of a product.
  static constexpr int kHeadBytes = 128, kKeyBytes = 2 * kHeadBytes;
  static constexpr int kKeyColumns = kColumns + kWindow - 1, kLineBytes = kKeyColumns * kKeyBytes;
  static constexpr int kStageLines = 4, kStageBytes = kStageLines * kLineBytes;
  static constexpr int kSharedBytes = kStages * kStageBytes;

  // The running maximum follows the scores only once they pass it by this power of two, which
  // fp16 holds with ease. So most steps rescale nothing.
  static constexpr float kSlack = 8;
  static constexpr float kLowest = -1e30f;

  using Scores = float[kTiles][kKeyTiles][4];
  using Sums = float[kTiles][8][4];

  HALO_DEVICE static float hidden() { return __uint_as_float(0xff800000u); }

  HALO_DEVICE static u32 place(int line, int column, int chunk) {
    return line * kLineBytes + column * kKeyBytes + 16 * (chunk ^ (2 * line + column % 2));
  }

  struct Line {
    int frame, row;
  };

  // A block's queries, and the keys that they reach.
  struct Box {
    Line query, key;
    int query_column, key_column, head_offset;
    int rows, lines;
    u32 inverse_rows;

    HALO_DEVICE explicit Box(const Params& p) {
      const int tile_rows = 1 << p.log2_tile_rows, tile_frames = kLines >> p.log2_tile_rows;
      query = {int(blockIdx.y) * tile_frames, int(blockIdx.x) * tile_rows};
      query_column = blockIdx.z % p.column_tiles * kColumns;
      head_offset = blockIdx.z / p.column_tiles * kHeadBytes;
      key = {p.frames.start(query.frame), p.rows.start(query.row)};
      key_column = p.columns.start(query_column);
      rows = p.rows.start(query.row + tile_rows - 1) + p.rows.window - key.row;
      lines = rows * (p.frames.start(query.frame + tile_frames - 1) + p.frames.window - key.frame);
      inverse_rows = (1 << 20) / rows + 1;
    }

    HALO_DEVICE Line key_line(int index) const {
      const int frame = index * inverse_rows >> 20;
      return {key.frame + frame, key.row + index - frame * rows};
    }

    HALO_DEVICE Line query_line(const Params& p, int own) const {
      const int index = 4 * own + threadIdx.x % 32 / 8;
      return {query.frame + (index >> p.log2_tile_rows),
              query.row + (index & ((1 << p.log2_tile_rows) - 1))};
    }

    HALO_DEVICE int own_column() const {
      return query_column + threadIdx.x / 32 * 2 + threadIdx.x / 4 % 2;
    }

    // Of this thread's first two channels of a query, or zero if there is no such query.
    HALO_DEVICE u32* address(const Params& p, const u64* frames, const FrameLayout& layout,
                             int own) const {
      const Line line = query_line(p, own);
      if (line.frame >= p.frames.queries || line.row >= p.rows.queries ||
          own_column() >= p.columns.queries)
        return nullptr;
      const u64 pixel = frames[line.frame] + layout.offset(line.row, own_column());
      return reinterpret_cast<u32*>(pixel + head_offset) + threadIdx.x % 4;
    }
  };

  HALO_DEVICE static u32 next(u32 stage) {
    return stage + kStageBytes == kSharedBytes ? 0 : stage + kStageBytes;
  }

  // A thread's part in filling the ring: one chunk of every few keys, on one line of each stage.
  // What lies outside the box becomes zeros, since a weight of zero would not hide a NaN.
  struct Fetcher {
    static constexpr int kAtOnce = kWarps / 2;  // columns of each line
    u64 from;
    u32 to, stage = 0, offset, is_value;
    int index, column, columns_left, valid;

    HALO_DEVICE Fetcher(const Params& p, const Box& box, u32 ring) {
      const int thread = fresh_thread_index(), chunk = thread % 16;
      index = thread / 32 % kStageLines, column = thread / 128 * 2 + thread / 16 % 2;
      columns_left = p.columns.queries - box.key_column - column;
      // Or the compiler derives them anew in every step.
      to = opaque(ring + place(index, column, chunk));
      offset = opaque(box.head_offset + chunk % 8 * 16 +
                      (box.key_column + column) * p.key_layout.pixel_stride);
      is_value = opaque(chunk / 8);
    }

    // Apart from copy(), so that this chain of dependent instructions can hide among products.
    HALO_DEVICE void locate(const Params& p, const Box& box) {
      const Line line = box.key_line(min(index, box.lines - 1));
      from = (is_value ? p.values[line.frame] : p.keys[line.frame]) + offset +
             u64(u32(line.row)) * u32(p.key_layout.row_stride);
      valid = index < box.lines ? columns_left : 0;
    }

    HALO_DEVICE void copy(const Params& p) {
      HALO_UNROLL for (int i = 0; i < kKeyColumns; i += kAtOnce)
        if (i + kAtOnce <= kKeyColumns || column + i < kKeyColumns)
          copy_async(to + stage + i * kKeyBytes, from + u32(i * p.key_layout.pixel_stride),
                     i < valid);
      commit_copy_group();
      index += kStageLines, stage = next(stage);
    }
  };

  // The online softmax's state. Maxima are of scaled scores, and sums are this thread's part.
  struct Softmax {
    float maxima[kRows], sums[kRows];
  };

  HALO_DEVICE static float& score(Scores& scores, int own, int column) {
    return scores[own / 2][column / 2][own % 2 * 2 + column % 2];
  }

  HALO_DEVICE static float largest(Scores& scores, int own) {
    float found = score(scores, own, 0);
    HALO_UNROLL for (int i = 1; i < kSpan; ++i) found = fmaxf(found, score(scores, own, i));
    return found;
  }

  // Masks the columns outside the window that starts at `first`, and keeps the maxima in range.
  HALO_DEVICE static void track_maxima(const Params& p, int first, const bool (&sees)[kRows],
                                       Scores& scores, Softmax& state, Sums& sums) {
    const bool is_narrow = p.columns.window != kWindow;
    bool must_rescale = is_narrow;
    float peaks[kRows];
    HALO_UNROLL for (int own = 0; own < kRows; ++own) {
      if (first) score(scores, own, 0) = hidden();
      if (!first) score(scores, own, kWindow) = hidden();
      peaks[own] = largest(scores, own);
      must_rescale |= sees[own] & (fmaf(peaks[own], p.log2_scale, -state.maxima[own]) > kSlack);
    }
    if (!__any_sync(kFullWarp, must_rescale)) return;

    if (is_narrow) {
      HALO_UNROLL for (int own = 0; own < kRows; ++own) {
        HALO_UNROLL for (int i = 1; i < kSpan; ++i)
          if (i >= first + p.columns.window) score(scores, own, i) = hidden();
        peaks[own] = largest(scores, own);
      }
    }
    HALO_UNROLL for (int own = 0; own < kRows; ++own) {
      float peak = fmaxf(state.maxima[own], sees[own] ? peaks[own] * p.log2_scale : kLowest);
      peak = fmaxf(peak, __shfl_xor_sync(kFullWarp, peak, 1));
      peak = fmaxf(peak, __shfl_xor_sync(kFullWarp, peak, 2));
      const float factor = exp2_approx(state.maxima[own] - peak);
      state.maxima[own] = peak;
      state.sums[own] *= factor;
      HALO_UNROLL for (int i = 0; i < 16; ++i) sums[own / 2][i / 2][own % 2 * 2 + i % 2] *= factor;
    }
  }

  // `keys`: this lane's row of the first ldmatrix. Other chunks differ from it by an exclusive or.
  template <bool kIsBFloat>
  HALO_DEVICE static void multiply_keys(const u32 (&queries)[kTiles][4][4], u32 keys,
                                        Scores& scores) {
    HALO_UNROLL for (int part = 0; part < 2; ++part) {
      HALO_UNROLL for (int n = 0; n < kKeyTiles; ++n) {
        u32 b[4];
        load_matrices((keys ^ 64 * part) + 2 * n * kKeyBytes, b);
        HALO_UNROLL for (int k = 0; k < 2; ++k) {
          HALO_UNROLL for (int m = 0; m < kTiles; ++m) {
            float(&d)[4] = scores[m][n];
            mma_float<kIsBFloat>(d[0], d[1], d[2], d[3], queries[m][2 * part + k], b[2 * k],
                                 b[2 * k + 1]);
          }
        }
      }
    }
  }

  template <bool kIsBFloat>
  HALO_DEVICE static void add_values(float scale, const bool (&sees)[kRows], const Scores& scores,
                                     u32 values, Softmax& state, Sums& sums) {
    float biases[kRows];
    HALO_UNROLL for (int own = 0; own < kRows; ++own)
      biases[own] = sees[own] ? -state.maxima[own] : hidden();
    HALO_UNROLL for (int k = 0; k < kKeyTiles / 2; ++k) {
      u32 weights[kTiles][4];
      HALO_UNROLL for (int m = 0; m < kTiles; ++m) {
        HALO_UNROLL for (int i = 0; i < 4; ++i) {
          const int own = 2 * m + i % 2;
          const float* pair = &scores[m][2 * k + i / 2][i % 2 * 2];
          const float low = exp2_approx(fmaf(pair[0], scale, biases[own]));
          const float high = exp2_approx(fmaf(pair[1], scale, biases[own]));
          state.sums[own] += low + high;
          weights[m][i] = pack_pair<kIsBFloat>(low, high);
        }
      }
      HALO_UNROLL for (int part = 0; part < 4; ++part) {
        u32 b[4];
        load_matrices_transposed((values ^ 32 * part) + 4 * k * kKeyBytes, b);
        HALO_UNROLL for (int m = 0; m < kTiles; ++m) {
          HALO_UNROLL for (int n = 0; n < 2; ++n) {
            float(&d)[4] = sums[m][2 * part + n];
            mma_float<kIsBFloat>(d[0], d[1], d[2], d[3], weights[m], b[2 * n], b[2 * n + 1]);
          }
        }
      }
    }
  }

  template <bool kIsBFloat>
  HALO_DEVICE static void store(const Params& p, const Box& box, const Softmax& state,
                                const Sums& sums) {
    HALO_UNROLL for (int own = 0; own < kRows; ++own) {
      float total = state.sums[own];
      total += __shfl_xor_sync(kFullWarp, total, 1);
      total += __shfl_xor_sync(kFullWarp, total, 2);
      const float share = rcp_approx(total);
      if (u32* out = box.address(p, p.outputs, p.out_layout, own)) {
        HALO_UNROLL for (int n = 0; n < 8; ++n) {
          const float* pair = &sums[own / 2][n][own % 2 * 2];
          out[4 * n] = pack_pair<kIsBFloat>(pair[0] * share, pair[1] * share);
        }
      }
    }
  }

  template <bool kIsBFloat>
  HALO_DEVICE static void compute(const Params& p, u32 ring) {
    const Box box(p);
    Fetcher fetcher(p, box, ring);
    HALO_UNROLL for (int stage = 0; stage < kStages - 1; ++stage) {
      fetcher.locate(p, box);
      fetcher.copy(p);
    }

    u32 queries[kTiles][4][4];
    Line starts[kRows];
    Softmax state;
    HALO_UNROLL for (int own = 0; own < kRows; ++own) {
      const u32* query = box.address(p, p.queries, p.query_layout, own);
      HALO_UNROLL for (int i = 0; i < 8; ++i)
        queries[own / 2][i / 2][i % 2 * 2 + own % 2] = query ? query[4 * i] : 0;
      const Line line = box.query_line(p, own);
      starts[own] = {p.frames.start(line.frame), p.rows.start(line.row)};
      state.maxima[own] = kLowest, state.sums[own] = 0;
    }

    const int lane = threadIdx.x % 32;
    const int warp_start = p.columns.start(box.own_column() & ~1);
    const int first = p.columns.start(box.own_column()) - warp_start;
    const int column = warp_start - box.key_column + lane % 2;
    const u32 keys = ring + place(lane % 8 / 2, column, lane / 8);
    const u32 values = ring + place(lane % 8 / 2, column + lane / 8 % 2 * 2, 8 + lane / 16);

    Sums sums = {};
    fetcher.locate(p, box);
    u32 stage = 0;
    HALO_NO_UNROLL for (int index = 0; index < box.lines; index += kStageLines) {
      wait_for_copy_groups<kStages - 2>();
      __syncthreads();
      fetcher.copy(p);
      const Line line = box.key_line(index + lane % 4);
      bool sees[kRows];
      HALO_UNROLL for (int own = 0; own < kRows; ++own)
        sees[own] = (u32(line.frame - starts[own].frame) < u32(p.frames.window)) &
                    (u32(line.row - starts[own].row) < u32(p.rows.window));
      Scores scores = {};
      multiply_keys<kIsBFloat>(queries, keys + stage, scores);
      track_maxima(p, first, sees, scores, state, sums);
      fetcher.locate(p, box);
      add_values<kIsBFloat>(p.log2_scale, sees, scores, values + stage, state, sums);
      stage = next(stage);
    }
    wait_for_copies();
    store<kIsBFloat>(p, box, state, sums);
  }

  HALO_DEVICE static void run(const Params& p) {
    extern __shared__ __align__(128) u8 shared[];
    const u32 ring = shared_address(shared);
    p.key_layout.dtype == kBFloat ? compute<true>(p, ring) : compute<false>(p, ring);
  }
};

}  // namespace halo
