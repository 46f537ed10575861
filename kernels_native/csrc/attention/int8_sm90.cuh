// The third kernel of 8-bit attention: both products in 8-bit integers, for sm_90.
//
// It is persistent. Each consumer warpgroup encodes 64 queries into shared memory, and takes them
// through a head's CodeTiles, which the two blocks of a cluster fetch for each other.
//
// A tile's weights are bytes under the tile's own maximum: under a running one most would round to
// zero. So each tile's product with the values is added to fp32 sums, with a factor to each row.
// The exponentials take as long as the products, and little else may be done for a score. That is
// why the values are unsigned: their product is then a valid float as it stands, 2^-149 times the
// integer, and one multiply-add converts, scales and adds it.
#pragma once
#include "attention/int8_codes.cuh"
#include "linear/epilogue.cuh"
#include "pipeline_sm90.cuh"

namespace halo {

template <int kWarpgroups, int kCluster, int kStages, int kMode>
struct Int8Attention {
  using Params = Int8AttentionParams;
  static constexpr int kThreads = (kWarpgroups + 1) * kWarpgroupThreads, kMinBlocks = 1;
  static constexpr int kQueries = 64 * kWarpgroups, kQueryBytes = kQueries * kHeadWidth;
  static constexpr int kTileBytes = sizeof(CodeTile), kMatrixBytes = kTileKeys * kHeadWidth;
  static constexpr int kStageBytes = 2 * kMatrixBytes + kStageAlignment;
  // Shared memory: the barriers, the queries, then the stages.
  static constexpr int kSharedBytes = 2 * kStageAlignment + kQueryBytes + kStages * kStageBytes;
  static constexpr bool kAhead = kMode & 1, kTurns = kMode & 2, kHalfPack = kMode & 4;
  static constexpr bool kProductTurns = kMode & 8;
  static constexpr int kOrder = kMode / 16 % 4, kMagic = kMode & 64, kNoExp = kMode & 128;

  // A tile at a row's reference has the factor 2^kLift. The reference moves only once a tile is
  // kHeadroom above it, which leaves the sums of 2^31 keys within fp32.
  static constexpr float kLift = 60, kHeadroom = 24;
  static constexpr float kLog2Of255 = 7.99435344f;

  using Product = i32[64];
  using Weights = u32[kTileKeys / 8];

  // Of the two rows that a thread has a part of. Scores are in powers of two.
  struct Rows {
    float query_scale[2], reference[2];
    float total[2];  // this thread's part of the weights' sum
    float sums[kHeadWidth / 2];
  };

  // The same rows in one tile.
  struct TileRows {
    float scale[2], peak[2];
    u32 last_counts;
  };

  // A place in the ring as one count, since the main loop has no register for more.
  struct Pipeline {
    u32 barriers, count;

    HALO_DEVICE Ring ring() const { return {barriers, count % kStages, count / kStages % 2}; }
    HALO_DEVICE u32 queries() const { return barriers + kStageAlignment; }
    HALO_DEVICE u32 tile() const { return queries() + kQueryBytes + ring().index * kStageBytes; }
  };

  // Neighbouring clusters take the same head, whose codes then come from L2.
  template <class Visit>
  HALO_DEVICE static void for_each_tile(const Params& p, Visit visit) {
    const Cluster cluster(kCluster);
    const u32 tiles = cluster.covering((p.queries + kQueries - 1) / kQueries);
    HALO_NO_UNROLL for (u32 i = cluster.index(); i < tiles * p.heads * p.batch; i += cluster.count())
      visit(i / tiles, (i % tiles * kCluster + cluster.rank()) * kQueries);
  }

  HALO_DEVICE static void load(const Params& p, Pipeline& pipe, u32 head) {
    const u32 part = Cluster(kCluster).rank() * (kTileBytes / kCluster);
    u64 from = u64(p.tiles + u64(head) * p.key_tiles) + part;
    HALO_NO_UNROLL for (int i = 0; i < p.key_tiles; ++i, from += kTileBytes) {
      pipe.ring().acquire(kTileBytes);
      if (kCluster == 1) copy_bulk(pipe.tile(), from, kTileBytes, pipe.ring().full());
      else copy_bulk_to_blocks(pipe.tile() + part, from, kTileBytes / kCluster, pipe.ring().full(), 0b11);
      ++pipe.count;
    }
  }

  // A thread's first row among its warpgroup's 64. The second is 8 on.
  HALO_DEVICE static u32 first_row(u32 thread) { return thread / 32 % 4 * 16 + thread % 32 / 4; }

  HALO_DEVICE static void encode_queries(const Params& p, u32 head, int top, u32 to, Rows& rows) {
    const u32 thread = fresh_thread_index(), lane = thread % 4;
    HALO_UNROLL for (int r = 0; r < 2; ++r) {
      const int place = first_row(thread) + 8 * r, query = top + place;
      QuarterRow row(p.q.row(head / p.heads, query, head % p.heads), p.dtype, lane, query < p.queries);
      row.apply(p.surveys[head].query_gain, lane, [](float x, float gain) { return x * gain; });
      rows.query_scale[r] = row.rotate(lane) * (1.f / 127);
      HALO_UNROLL for (int half = 0; half < 2; ++half)
        store_shared(to + swizzled(place, lane + 4 * half), row.codes(half, rcp_approx(rows.query_scale[r])));
    }
    shared_stores_fence();
  }

  HALO_DEVICE static u64 matrix(u32 at) { return u64(0x40000040) << 32 | at; }

  HALO_DEVICE static void start_scores(u32 queries, u32 tile, Product& scores) {
    const u32 a = queries / 16 % 0x4000 + 0x10000, b = tile / 16 % 0x4000 + 0x10000;
    wgmma_fence();
    wgmma_bytes_set(scores, matrix(a), matrix(b));
    HALO_UNROLL for (int step = 1; step < kHeadWidth / 32; ++step)
      wgmma_bytes_add(scores, matrix(a + 2 * step), matrix(b + 2 * step));
    wgmma_commit();
  }

  HALO_DEVICE static void start_values(Weights& weights, u32 tile, Product& product) {
    const u32 b = (tile + kMatrixBytes) / 16 % 0x4000 + 0x10000;
    pin_registers(weights);
    wgmma_fence();
    wgmma_unsigned_set(product, weights, matrix(b));
    HALO_UNROLL for (int step = 1; step < kTileKeys / 32; ++step)
      wgmma_unsigned_add(product, weights + 4 * step, matrix(b + 2 * step));
    wgmma_commit();
  }

  HALO_DEVICE static TileRows read_scales(u32 tile, const Rows& rows) {
    TileRows own;
    float key_scale;
    load_shared(tile + 2 * kMatrixBytes + threadIdx.x % 4 * 8, key_scale, own.last_counts);
    HALO_UNROLL for (int r = 0; r < 2; ++r) own.scale[r] = key_scale * rows.query_scale[r];
    return own;
  }

  HALO_DEVICE static void find_peaks(Product& scores, TileRows& own, int turn = -1) {
    pin_registers(scores);
    HALO_UNROLL for (int r = 0; r < 2; ++r) {
      auto score = [&](int i) { return scores[i / 2 * 4 + 2 * r + i % 2]; };
      i32 first = score(0), second = score(1);
      HALO_UNROLL for (int i = 2; i < 30; i += 4) {
        first = max(max(first, score(i)), score(i + 1));
        second = max(max(second, score(i + 2)), score(i + 3));
      }
      first = max(max(first, score(30)), score(31));
      // Rounded down, so that the largest weight is not zero however large the scores are.
      own.peak[r] = __fmul_rd(float(max(first, second)), own.scale[r]);
    }
    if (kTurns && !kAhead) wait_for_turn(turn);
    HALO_UNROLL for (int r = 0; r < 2; ++r) own.peak[r] = quad_max(own.peak[r]);
  }

  // Also gives this thread's part of their sum.
  HALO_DEVICE static void weigh(const Product& scores, const TileRows& own, Weights& weights,
                                i32 (&totals)[2]) {
    totals[0] = totals[1] = 0;
    HALO_UNROLL for (int i = 0; i < kTileKeys / 8; ++i) {
      const int r = i % 2, first = i / 2 * 8 + 2 * r;
      const float shift = (kHalfPack ? kLog2Of255 - 24 : kLog2Of255) - own.peak[r];
      auto weight = [&](int j) {
        const float x = kMagic ? fmaf(__int_as_float(scores[first + j] + 0x4b400000), own.scale[r], fmaf(own.scale[r], -12582912.f, shift))
                               : fmaf(float(scores[first + j]), own.scale[r], shift);
        return kNoExp ? x : exp2_approx(x);
      };
      if (kHalfPack) weights[i] = __byte_perm(pack_pair<false>(weight(0), weight(1)), pack_pair<false>(weight(4), weight(5)), 0x6420);
      else weights[i] = pack_bytes<false>(weight(0), weight(1), weight(4), weight(5));
      totals[r] = dot_bytes(weights[i], i < kTileKeys / 8 - 2 ? 0x01010101 : own.last_counts, totals[r]);
    }
  }

  // What the tile's rows count for beside the others.
  HALO_DEVICE static void find_factors(const TileRows& own, Rows& rows, float (&factors)[2]) {
    const float rise = fmaxf(own.peak[0] - rows.reference[0], own.peak[1] - rows.reference[1]);
    if (__any_sync(kFullWarp, rise > kHeadroom)) {
      HALO_UNROLL for (int r = 0; r < 2; ++r) {
        const float reference = fmaxf(rows.reference[r], own.peak[r]);
        const float factor = exp2_approx(rows.reference[r] - reference);
        rows.reference[r] = reference;
        rows.total[r] *= factor;
        HALO_UNROLL for (int i = 0; i < kHeadWidth / 4; ++i) rows.sums[i / 2 * 4 + 2 * r + i % 2] *= factor;
      }
    }
    HALO_UNROLL for (int r = 0; r < 2; ++r)
      factors[r] = exp2_approx(own.peak[r] - rows.reference[r] + kLift);
  }

  HALO_DEVICE static void count(const i32 (&totals)[2], const float (&factors)[2], Rows& rows) {
    HALO_UNROLL for (int r = 0; r < 2; ++r)
      rows.total[r] = fmaf(float(totals[r]), factors[r], rows.total[r]);
  }

  HALO_DEVICE static void add(Product& product, const float (&factors)[2], Rows& rows) {
    pin_registers(product);
    HALO_UNROLL for (int i = 0; i < kHeadWidth / 2; ++i)
      rows.sums[i] = fmaf(__int_as_float(product[i]), factors[i / 2 % 2], rows.sums[i]);
    pin_registers(rows.sums);
  }

  HALO_DEVICE static void release(u32 barrier) {
    if (kCluster == 1) barrier_arrive(barrier, threadIdx.x % 32 == 0);
    else barrier_arrive_at(barrier, threadIdx.x % 4, threadIdx.x % 32 < kCluster);
  }

  HALO_DEVICE static int next(int warpgroup) { return warpgroup == kWarpgroups - 1 ? 0 : warpgroup + 1; }

  HALO_DEVICE static void attend(const Params& p, Pipeline& pipe, int warpgroup, u32 queries, Rows& rows) {
    const u32 end = pipe.count + p.key_tiles;
    HALO_NO_UNROLL do {
      Product scores, product;
      Weights weights;
      i32 totals[2];
      float factors[2];
      pipe.ring().wait_until_full();
      if (kProductTurns) wait_for_turn(warpgroup);
      start_scores(queries, pipe.tile(), scores);
      TileRows own = read_scales(pipe.tile(), rows);
      wgmma_wait<0>();
      find_peaks(scores, own, warpgroup);
      if (kProductTurns) give_turn(next(warpgroup));
      if (kOrder == 1) find_factors(own, rows, factors);
      weigh(scores, own, weights, totals);
      if (kTurns) give_turn(next(warpgroup));
      if (kOrder == 2) find_factors(own, rows, factors);
      if (kOrder) count(totals, factors, rows);
      start_values(weights, pipe.tile(), product);
      if (!kOrder) find_factors(own, rows, factors), count(totals, factors, rows);
      wgmma_wait<0>();
      pin_registers(weights);
      release(pipe.ring().empty());
      ++pipe.count;
      add(product, factors, rows);
    } while (pipe.count != end);
  }

  HALO_DEVICE static void attend_ahead(const Params& p, Pipeline& pipe, int warpgroup, u32 queries, Rows& rows) {
    const u32 last = pipe.count + p.key_tiles - 1;
    Weights weights;
    i32 totals[2];
    float factors[2];
    {
      Product scores;
      pipe.ring().wait_until_full();
      start_scores(queries, pipe.tile(), scores);
      TileRows own = read_scales(pipe.tile(), rows);
      wgmma_wait<0>();
      find_peaks(scores, own);
      weigh(scores, own, weights, totals);
      find_factors(own, rows, factors), count(totals, factors, rows);
    }
    if (pipe.count != last) Pipeline{pipe.barriers, pipe.count + 1}.ring().wait_until_full();
    HALO_NO_UNROLL while (pipe.count != last) {
      Product scores, product;
      const u32 tile = pipe.tile(), emptied = pipe.ring().empty();
      ++pipe.count;
      if (kTurns) wait_for_turn(warpgroup);
      start_scores(queries, pipe.tile(), scores);
      start_values(weights, tile, product);
      if (kTurns) give_turn(next(warpgroup));
      TileRows own = read_scales(pipe.tile(), rows);
      wgmma_wait<1>();
      find_peaks(scores, own);
      Weights fresh;
      weigh(scores, own, fresh, totals);
      if (pipe.count != last && totals[0] + totals[1] != 0x7fffffff) Pipeline{pipe.barriers, pipe.count + 1}.ring().wait_until_full();
      wgmma_wait<0>();
      pin_registers(weights);
      release(emptied);
      add(product, factors, rows);
      HALO_UNROLL for (int i = 0; i < 16; ++i) weights[i] = fresh[i];
      find_factors(own, rows, factors), count(totals, factors, rows);
    }
    Product product;
    start_values(weights, pipe.tile(), product);
    wgmma_wait<0>();
    pin_registers(weights);
    release(pipe.ring().empty());
    ++pipe.count;
    add(product, factors, rows);
  }

  HALO_DEVICE static void store(const Params& p, u32 head, int top, Rows& rows) {
    const u32 thread = fresh_thread_index(), lane = thread % 4;
    float shares[2];
    HALO_UNROLL for (int r = 0; r < 2; ++r) {
      float total = rows.total[r];
      total += __shfl_xor_sync(kFullWarp, total, 1);
      total += __shfl_xor_sync(kFullWarp, total, 2);
      shares[r] = rcp_approx(total * 0x1p-75f * 0x1p-74f);
    }
    const HeadSurvey& survey = p.surveys[head];
    const int query = top + first_row(thread);
    const u64 out = p.out.row(head / p.heads, query, head % p.heads) + 16 * lane;
    HALO_UNROLL for (int i = 0; i < kHeadWidth / 32; ++i) {
      float results[2][8];
      HALO_UNROLL for (int j = 0; j < 8; ++j) {
        const int channel = 32 * i + j / 2 * 8 + 2 * lane + j % 2;
        const float step = __ldg(survey.value_step + channel), zero = __ldg(survey.value_zero + channel);
        HALO_UNROLL for (int r = 0; r < 2; ++r)
          results[r][j] = fmaf(rows.sums[16 * i + j / 2 * 4 + 2 * r + j % 2], shares[r], -zero) * step;
      }
      HALO_UNROLL for (int r = 0; r < 2; ++r) {
        Vector packed = pack(results[r], p.dtype);
        transpose_in_quad(packed);
        store_vector(out + 8 * r * p.out.token_stride + 64 * i, packed, query + 8 * r < p.queries);
      }
    }
  }

  HALO_DEVICE static void run(const Params& p) {
    extern __shared__ __align__(128) u8 shared[];
    Pipeline pipe{align_for_stages(shared_address(shared)), 0};
    set_up_barriers(kStages, [&](u32 stage) { pipe.ring().template init<kWarpgroups>(stage, kCluster); });

    auto produce = [&p, pipe]() mutable {
      for_each_tile(p, [&](u32 head, int) { load(p, pipe, head); });
      pipe.ring().drain(kStages);
    };
    split_roles<kWarpgroups == 2 ? 24 : 32, kWarpgroups>(produce, [&](int warpgroup) {
      const u32 queries = pipe.queries() + warpgroup * (kQueryBytes / kWarpgroups);
      if ((kTurns || kProductTurns) && warpgroup == kWarpgroups - 1) give_turn(0);
      for_each_tile(p, [&](u32 head, int top) {
        const float lowest = __uint_as_float(0xff800000u);
        Rows rows{{}, {lowest, lowest}};
        top += 64 * warpgroup;
        encode_queries(p, head, top, queries, rows);
        warpgroup_sync(4 + warpgroup);
        if constexpr (kAhead) attend_ahead(p, pipe, warpgroup, queries, rows);
        else attend(p, pipe, warpgroup, queries, rows);
        warpgroup_sync(4 + warpgroup);
        store(p, head, top, rows);
      });
    });
  }
};

}  // namespace halo
