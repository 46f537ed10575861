// Multi-head attention with fp16 sums, which GeForce cards take at twice the rate of fp32 sums.
//
// A warp has 32 queries, which it keeps in shared memory as A fragments. A lane has four of those
// rows: g, g + 8, g + 16 and g + 24. The block reads its head's tiles (fp16_tiles.cuh) as one stream,
// through a ring, so every address in the loop is a constant away from one register.
//
// A tile's weights are relative to that tile's own top score, so they use all of fp16's range even
// beside a sink. Their products with the values are summed in fp16 over that one tile. The FMA that
// adds such a run into fp32 also applies the tile's share of the softmax, and its values' scale.
#pragma once
#include "attention/fp16_scores.cuh"
#include "attention/fp16_tiles.cuh"
#include "ptx/barrier.cuh"

namespace halo {

// kKeys are in a tile, and kRun columns of 16 channels are summed at once. kAhead fragments wait in
// registers, so that a warp has work right after a barrier.
template <int kWidth, class Scores, int kKeys, int kWarps, int kRun, int kAhead>
struct Fp16Attention {
  using Params = Fp16AttentionParams;
  using Pair = typename Scores::Pair;
  static constexpr int kThreads = 32 * kWarps, kMinBlocks = 8 / kWarps, kQueries = 32 * kWarps;
  static constexpr int kSteps = kKeys / 16, kColumns = kWidth / 16;
  static constexpr int kKeyFragments = kColumns * kSteps, kFragments = 2 * kKeyFragments;
  // Two warps share each tensor core, and one should multiply while the other takes its softmax.
  // Those of two blocks drift apart by themselves. In one block, the last four run a stage behind.
  static constexpr bool kLags = kWarps == 8;
  static constexpr int kRingBytes = 32768, kStages = kLags ? 4 : 2, kInFlight = kStages - 1 - kLags;
  static constexpr int kStageBytes = kRingBytes / kStages;
  static constexpr int kStageFragments = kStageBytes / kFragmentBytes;
  static constexpr int kSharedBytes = kRingBytes + kQueries * 2 * kWidth;
  // A row's reference is set this far above its top score, so that it seldom has to move.
  static constexpr float kHeadroom = 8;
  static_assert(kFragments * kFragmentBytes % kRingBytes == 0, "a tile starts the ring anew");
  static_assert(kKeys <= 128 && kWidth <= 128, "longer sums could overflow");

  // It fetches up to a ring beyond the last tile, which the scratch has room for.
  struct Stream {
    const u8* shared;
    u64 head;
    u32 offset;  // of this thread's next copy, from the head's first tile
    Vector ahead[kAhead];

    HALO_DEVICE void fetch() {
      const u32 to = shared_address(shared) + offset % kRingBytes;
      HALO_UNROLL for (int byte = 0; byte < kStageBytes / kWarps; byte += kFragmentBytes)
        copy_async(to + byte, head + offset + byte, true);
      commit_copy_group();
      offset += kStageBytes;
    }

    // Waits for the next stage, and refills the one that every warp has left.
    HALO_DEVICE void advance() {
      wait_for_copy_groups<kInFlight - 1>();
      sync_threads<kThreads>();
      fetch();
    }

    HALO_DEVICE Vector read(int fragment) {
      if (fragment % kStageFragments == 0) advance();
      const Vector* own = reinterpret_cast<const Vector*>(shared) + threadIdx.x % 32;
      return own[fragment % (kStages * kStageFragments) * 32];
    }

    // A tile's fragments must be taken in order.
    HALO_DEVICE Vector take(int fragment) {
      const Vector taken = ahead[fragment % kAhead];
      ahead[fragment % kAhead] = read(fragment + kAhead);
      return taken;
    }
  };

  // A warp's first query, and its head, counted through the whole batch from the scratch's first.
  struct Place {
    int head, query;

    HALO_DEVICE Place(const Params& p, int warp) {
      const int extra = int(blockIdx.x) - p.whole_blocks;
      const int block = extra < 0 ? blockIdx.x : p.whole_blocks + extra / 2;
      const int blocks = (p.queries + kQueries - 1) / kQueries;
      head = block / blocks;
      query = block % blocks * kQueries + 32 * warp;
      if (extra >= 0) query = warp < kWarps / 2 ? query + extra % 2 * (kQueries / 2) : p.queries;
    }

    HALO_DEVICE u64 row(const Params& p, const HeadTensor& x, int token) const {
      const int own = p.first_key_head * p.group + head, heads = p.key_heads * p.group;
      return x.row(own / heads, token, own % heads);
    }
  };

  // The softmax of one of a quad's four rows. Lane t keeps row t's, to save registers.
  struct Row {
    float query_scale;
    float reference;  // a weight is exp2(score - reference)
    float total;      // of the weights
  };
  using Sums = float2[2][kColumns][4];

  HALO_DEVICE static float largest_of_row(const float (&by_row)[4]) {
    return reduce_and_scatter(by_row, [](float a, float b) { return fmaxf(a, b); });
  }

  // Each lane reads back only what it wrote.
  HALO_DEVICE static Row load_queries(const Params& p, const Place& place, Vector* queries) {
    const int lane = threadIdx.x % 32;
    Vector chunks[4][kWidth / 32];
    HALO_UNROLL for (int row = 0; row < 4; ++row) {
      const int query = place.query + 8 * row + lane / 4;
      const u64 from = place.row(p, p.q, query) + lane % 4 * 16;
      HALO_UNROLL for (int i = 0; i < kWidth / 32; ++i)
        chunks[row][i] = load_vector(from + 64 * i, query < p.queries);
    }
    float values[4][kWidth / 32][8], sizes[4] = {};
    HALO_UNROLL for (int i = 0; i < kWidth / 8; ++i) {
      unpack(chunks[i % 4][i / 4], p.q_dtype, values[i % 4][i / 4]);
      for (const float x : values[i % 4][i / 4]) sizes[i % 4] = grow_size(sizes[i % 4], x);
    }
    const PowerOfTwo<kOperandBits> scale(largest_of_row(sizes));
    HALO_UNROLL for (int row = 0; row < 4; ++row) {
      const float up = from_lane_of_quad(scale.up, row);
      HALO_UNROLL for (int i = 0; i < kWidth / 8; ++i) {
        const float* pair = values[row][i / 4] + i % 4 * 2;
        chunks[row][i / 4].pair[i % 4] = pack_pair<false>(pair[0] * up, pair[1] * up);
      }
    }
    HALO_UNROLL for (int i = 0; i < 2 * kColumns; ++i) {
      const u32* upper = chunks[i % 2 * 2][i / 4].pair + i / 2 % 2 * 2;
      const u32* lower = chunks[i % 2 * 2 + 1][i / 4].pair + i / 2 % 2 * 2;
      queries[kThreads * i] = {{upper[0], lower[0], upper[1], lower[1]}};
    }
    return {scale.down, minus_infinity(), 0};
  }

  HALO_DEVICE static void score(const Vector* queries, Stream& stream,
                                Pair (&scores)[2][kSteps][4]) {
    HALO_UNROLL for (int column = 0; column < kColumns; ++column) {
      const Vector own[2] = {queries[kThreads * 2 * column], queries[kThreads * (2 * column + 1)]};
      HALO_UNROLL for (int step = 0; step < kSteps; ++step) {
        const Vector keys = stream.take(column * kSteps + step);
        HALO_UNROLL for (int i = 0; i < 4; ++i)
          Scores::multiply(scores[i / 2][step] + i % 2 * 2, own[i / 2].pair, keys.pair + i % 2 * 2);
      }
    }
  }

  HALO_DEVICE static float top_score(const Pair (&scores)[2][kSteps][4]) {
    float tops[4];
    HALO_UNROLL for (int row = 0; row < 4; ++row) {
      Pair top = scores[row / 2][0][row % 2];
      HALO_UNROLL for (int i = 1; i < 2 * kSteps; ++i)
        top = Scores::larger(top, scores[row / 2][i / 2][i % 2 * 2 + row % 2]);
      tops[row] = Scores::largest(top);
    }
    return largest_of_row(tops);
  }

  HALO_DEVICE static void raise_reference(float top, Row& own, Sums& sums) {
    if (!__any_sync(kFullWarp, top > own.reference)) return;
    const float reference = top > own.reference ? top + kHeadroom : own.reference;
    const float own_factor = exp2_approx(own.reference - reference);
    own.reference = reference, own.total *= own_factor;
    HALO_UNROLL for (int row = 0; row < 4; ++row) {
      const float factor = from_lane_of_quad(own_factor, row);
      HALO_UNROLL for (int i = 0; i < 2 * kColumns; ++i) {
        float2& sum = sums[row / 2][i / 2][i % 2 * 2 + row % 2];
        sum.x *= factor, sum.y *= factor;
      }
    }
  }

  // prepare(step) makes a step's weights, just before their first use, and the last one makes the
  // rows' factors too. The tensor cores then work through the exponentials.
  template <class Prepare>
  HALO_DEVICE static void accumulate(const u32 (&weights)[2][kSteps][4], const float (&factors)[4],
                                     Stream& stream, Sums& sums, Prepare prepare) {
    HALO_UNROLL for (int first = 0; first < kColumns; first += kRun) {
      u32 runs[kRun][2][4] = {};
      HALO_UNROLL for (int i = 0; i < kSteps * kRun; ++i) {
        const Vector values = stream.take(kKeyFragments + first * kSteps + i);
        if (first == 0 && i % kRun == 0) prepare(i / kRun);
        HALO_UNROLL for (int j = 0; j < 4; ++j) {
          HalfScores::multiply(runs[i % kRun][j / 2] + j % 2 * 2, weights[j / 2][i / kRun],
                               values.pair + j % 2 * 2);
        }
      }
      HALO_UNROLL for (int i = 0; i < 8 * kRun; ++i) {
        const int half = i / 4 % 2;
        float low, high;
        unpack_pair<false>(runs[i / 8][half][i % 4], low, high);
        float2& sum = sums[half][first + i / 8][i % 4];
        const float factor = factors[2 * half + i % 2];
        sum.x = fmaf(low, factor, sum.x), sum.y = fmaf(high, factor, sum.y);
      }
    }
  }

  // `left` keys remain, this tile's included.
  HALO_DEVICE static void attend_tile(const Vector* queries, TileScales scales, int left,
                                      Stream& stream, Row& own, Sums& sums) {
    Pair scores[2][kSteps][4] = {};
    score(queries, stream, scores);
    if (left < kKeys) {
      const int count = left - fresh_thread_index() % 4 * 2;
      HALO_UNROLL for (int i = 0; i < 8 * kSteps; ++i) {
        Pair& pair = scores[i % 2][i / 8][i / 2 % 4];
        pair = Scores::masked(pair, count - i / 4 * 8);
      }
    }

    // fp16 holds no smaller scale, and scores under it are as good as zero either way.
    const float top = top_score(scores), scale = fmaxf(own.query_scale * scales.scores, 0x1p-24f);
    Pair lines[4];
    HALO_UNROLL for (int row = 0; row < 4; ++row)
      lines[row] = Scores::from_lane(Scores::line(top, scale), row);
    raise_reference(top * scale, own, sums);
    const float share = exp2_approx(top * scale - own.reference);

    u32 weights[2][kSteps][4], runs[4];
    float factors[4];
    auto prepare = [&](int step) {
      HALO_UNROLL for (int row = 0; row < 4; ++row) {
        const Pair* from = scores[row / 2][step] + row % 2;
        u32* to = weights[row / 2][step] + row % 2;
        to[0] = Scores::weights(from[0], lines[row]), to[2] = Scores::weights(from[2], lines[row]);
        const u32 sum = add_halves(to[0], to[2]);
        runs[row] = step ? add_halves(runs[row], sum) : sum;
      }
      if (step < kSteps - 1) return;
      float totals[4];
      HALO_UNROLL for (int row = 0; row < 4; ++row) {
        float low, high;
        unpack_pair<false>(runs[row], low, high);
        totals[row] = low + high;
        factors[row] = from_lane_of_quad(share * scales.values, row);
      }
      own.total += share * reduce_and_scatter(totals, [](float a, float b) { return a + b; });
    };
    accumulate(weights, factors, stream, sums, prepare);
  }

  HALO_DEVICE static void store(const Params& p, const Row& own, const Sums& sums) {
    const int thread = fresh_thread_index();
    const Place place(p, thread / 32);
    HALO_UNROLL for (int row = 0; row < 4; ++row) {
      const float share = from_lane_of_quad(rcp_approx(own.total), row);
      const int query = place.query + 8 * row + thread % 32 / 4;
      const u64 to = place.row(p, p.out, query) + thread % 4 * 16;
      HALO_UNROLL for (int chunk = 0; chunk < kWidth / 32; ++chunk) {
        float values[8];
        HALO_UNROLL for (int i = 0; i < 8; ++i) {
          const float2 sum = sums[row / 2][chunk / 2 * 4 + i / 2][i % 2 * 2 + row % 2];
          const float value = (chunk % 2 ? sum.y : sum.x) * share;
          values[i] = value != value ? p.for_nan : fminf(fmaxf(value, -p.limit), p.limit);
        }
        store_vector(to + 64 * chunk, pack(values, p.out_dtype), query < p.queries);
      }
    }
  }

  HALO_DEVICE static void run(const Params& p) {
    extern __shared__ __align__(128) u8 shared[];
    // The shuffle shows the compiler that a warp never diverges, so it may use uniform registers.
    const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
    const Place place(p, warp);
    const u32 first_tile = place.head / p.group * p.key_tiles;
    Stream stream{shared, u64(p.fragments + u64(first_tile) * (32 * kFragments)),
                  warp * (kStageBytes / kWarps) + threadIdx.x % 32 * 16};
    HALO_UNROLL for (int stage = 0; stage < kInFlight; ++stage) stream.fetch();

    if (place.query < p.queries) {
      Vector* const queries = reinterpret_cast<Vector*>(shared + kRingBytes) + threadIdx.x;
      Row row = load_queries(p, place, queries);
      if (kLags && warp >= kWarps / 2) stream.advance();
      HALO_UNROLL for (int i = 0; i < kAhead; ++i) stream.ahead[i] = stream.read(i);
      Sums sums = {};
      HALO_NO_UNROLL for (int tile = 0; tile < p.key_tiles; ++tile)
        attend_tile(queries, p.scales[first_tile + tile], p.keys - tile * kKeys, stream, row, sums);
      if (kLags && warp < kWarps / 2) stream.advance();
      store(p, row, sums);
    } else {
      // A warp with no queries only fetches its share, and leaves the tensor cores to the others.
      const int stages = p.key_tiles * (kFragments / kStageFragments) + 1 + kLags;
      HALO_NO_UNROLL for (int stage = 0; stage < stages; ++stage) stream.advance();
    }
    wait_for_copies();
  }
};

}  // namespace halo
