// Exact multi-head attention with heads of 64, for sm_90, under an online softmax.
//
// At this width a tile's exponentials take as long as its two products, so the kernel's work is to
// keep both units busy. It is persistent, and three consumer warpgroups each own 64 of a block's
// queries. A warpgroup also takes the softmax of one tile of keys while the tensor cores add up the
// values of the tile before. A stage of the ring holds a tile's keys and its values.
#pragma once
#include "linear/epilogue.cuh"
#include "pipeline_sm90.cuh"

namespace halo {

struct HeadAttentionParams {
  TensorMap query_map, key_map, value_map;  // of [batch, tokens, heads, 64]
  u64 out;
  i64 batch_stride, token_stride, head_stride;  // out's, in bytes, and multiples of 16
  i32 batch, heads, queries, keys;
  float log2_scale;      // positive
  float limit, for_nan;  // what results are clamped to, and what is stored for a NaN
};

template <bool kIsBFloat, int kMode = 1>
struct HeadAttention {
  using Params = HeadAttentionParams;
  static constexpr int kWarpgroups = 3, kThreads = (kWarpgroups + 1) * kWarpgroupThreads;
  static constexpr int kMinBlocks = 1;
  static constexpr int kWidth = 64, kQueries = 64 * kWarpgroups, kKeys = 128, kFewKeys = 32;
  static constexpr int kQueryBytes = kQueries * 2 * kWidth, kKeyBytes = kKeys * 2 * kWidth;
  static constexpr int kQueryStages = 2, kStages = 5;
  using Scores = float[kKeys / 2];
  using Probs = u32[kKeys / 4];
  using Sum = float[kWidth / 2];

  // Shared memory: the barriers of both rings, then the queries' stages, then the others.
  static constexpr int kBarrierBytes = (kQueryStages + kStages) * Ring::kBarrierBytes;
  static constexpr int kSharedBytes =
      2 * kStageAlignment + kQueryStages * kQueryBytes + kStages * 2 * kKeyBytes;

  struct Pipeline {
    Ring query_ring, ring;

    HALO_DEVICE u32 start() const { return align_for_stages(query_ring.barriers + kBarrierBytes); }
    HALO_DEVICE u32 queries() const { return start() + query_ring.index * kQueryBytes; }
    HALO_DEVICE u32 keys() const {
      return start() + kQueryStages * kQueryBytes + ring.index * 2 * kKeyBytes;
    }
  };

  // For the two rows that a thread has a part of.
  struct Softmax {
    float row_max[2];
    float row_sum[2];  // this thread's part
    float factor[2];   // what the last tile's maximum has done to all that came before
  };

  // Neighbouring blocks take the same head, whose keys then come from L2.
  template <class Visit>
  HALO_DEVICE static void for_each_tile(const Params& p, Visit visit) {
    const u32 tiles = (p.queries + kQueries - 1) / kQueries, count = tiles * p.heads * p.batch;
    HALO_NO_UNROLL for (u32 i = blockIdx.x; i < count; i += gridDim.x)
      visit(i / tiles / p.heads, i / tiles % p.heads, i % tiles * kQueries);
  }

  // Keys go from last to first, so that the ragged tile is outside the main loop.
  HALO_DEVICE static int last_tile(const Params& p) { return (p.keys - 1) & -kKeys; }

  HALO_DEVICE static void load(const Params& p, Pipeline& pipe, int batch, int head, int top) {
    pipe.query_ring.acquire(kQueryBytes);
    copy_box(pipe.queries(), &p.query_map, pipe.query_ring.full(), 0, head, top, batch);
    pipe.query_ring.advance(kQueryStages);
    HALO_NO_UNROLL for (int key = last_tile(p); key >= 0; key -= kKeys) {
      pipe.ring.acquire(2 * kKeyBytes);
      copy_box(pipe.keys(), &p.key_map, pipe.ring.full(), 0, head, key, batch);
      copy_box(pipe.keys() + kKeyBytes, &p.value_map, pipe.ring.full(), 0, head, key, batch);
      pipe.ring.advance(kStages);
    }
  }

  HALO_DEVICE static void start_scores(u32 queries, u32 keys, Scores& scores) {
    const u64 a = swizzled_rows_descriptor(queries), b = swizzled_rows_descriptor(keys);
    wgmma_fence();
    HALO_UNROLL for (int step = 0; step < kWidth / 16; ++step)
      wgmma_or_set<kIsBFloat>(scores, a + 2 * step, b + 2 * step, step);
    wgmma_commit();
  }

  HALO_DEVICE static void start_sum(Probs& probs, u32 values, Sum& sum) {
    const u64 b = swizzled_rows_descriptor(values);
    pin_registers(sum);
    pin_registers(probs);
    wgmma_fence();
    HALO_UNROLL for (int step = 0; step < kKeys / 16; ++step)
      wgmma_from_registers<kIsBFloat>(sum, probs + 4 * step, b + step * 2 * kWidth);
    wgmma_commit();
  }

  // Turns the scores of the first kCount keys into probabilities, short of their sum.
  template <int kCount>
  HALO_DEVICE static void exponentiate(float scale, Scores& scores, Softmax& state) {
    float shift[2];
    HALO_UNROLL for (int row = 0; row < 2; ++row) {
      float even = state.row_max[row], odd = even;
      HALO_UNROLL for (int i = 2 * row; i < kCount / 2; i += 4)
        even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
      float new_max = fmaxf(even, odd);
      new_max = fmaxf(new_max, __shfl_xor_sync(kFullWarp, new_max, 1));
      new_max = fmaxf(new_max, __shfl_xor_sync(kFullWarp, new_max, 2));
      state.factor[row] = exp2_approx((state.row_max[row] - new_max) * scale);
      state.row_max[row] = new_max;
      state.row_sum[row] *= state.factor[row];
      shift[row] = -new_max * scale;
    }
    HALO_UNROLL for (int i = 0; i < kCount / 2; ++i) {
      scores[i] = exp2_approx(fmaf(scores[i], scale, shift[i / 2 % 2]));
      state.row_sum[i / 2 % 2] += scores[i];
    }
  }

  template <int kCount>
  HALO_DEVICE static void round(const Scores& scores, Probs& probs) {
    HALO_UNROLL for (int i = 0; i < kKeys / 4; ++i)
      probs[i] = i < kCount / 4 ? pack_pair<kIsBFloat>(scores[2 * i], scores[2 * i + 1]) : 0;
  }

  // The first softmax, over `count` keys, which is at most kCount.
  template <int kCount>
  HALO_DEVICE static void begin(float scale, int count, Scores& scores, Softmax& state,
                                Probs& probs) {
    const float lowest = __uint_as_float(0xff800000u);
    const int own = count - 2 * int(threadIdx.x % 4);
    HALO_UNROLL for (int i = 0; i < kCount / 2; ++i)
      if (i / 4 * 8 + i % 2 >= own) scores[i] = lowest;
    state = {{lowest, lowest}, {}, {}};
    exponentiate<kCount>(scale, scores, state);
    round<kCount>(scores, probs);
  }

  HALO_DEVICE static void store(const Params& p, u64 out, int top, const Softmax& state,
                                const Sum& sum) {
    const u32 thread = fresh_thread_index() % kWarpgroupThreads;
    HALO_UNROLL for (int row = 0; row < 2; ++row) {
      float total = state.row_sum[row];
      total += __shfl_xor_sync(kFullWarp, total, 1);
      total += __shfl_xor_sync(kFullWarp, total, 2);
      const float share = rcp_approx(total);
      auto result = [&](int i) {
        const float value = sum[i + 2 * row] * share;
        return value != value ? p.for_nan : fminf(fmaxf(value, -p.limit), p.limit);
      };
      const int query = top + thread / 32 * 16 + thread % 32 / 4 + 8 * row;
      HALO_UNROLL for (int i = 0; i < kWidth / 32; ++i) {
        Vector packed;
        HALO_UNROLL for (int j = 0; j < 4; ++j)
          packed.pair[j] = pack_pair<kIsBFloat>(result(16 * i + 4 * j), result(16 * i + 4 * j + 1));
        transpose_in_quad(packed);
        store_vector(out + query * p.token_stride + 64 * i + 16 * (thread % 4), packed,
                     query < p.queries);
      }
    }
  }

  HALO_DEVICE static void wait_for_next(Ring ring) {
    ring.advance(kStages);
    ring.wait_until_full();
  }

  HALO_DEVICE static int next(int warpgroup) { return warpgroup == kWarpgroups - 1 ? 0 : warpgroup + 1; }

  HALO_DEVICE static void compute(const Params& p, Pipeline& pipe, int warpgroup, u64 out, int top) {
    const u32 queries = pipe.queries() + warpgroup * (kQueryBytes / kWarpgroups);
    const bool leads = threadIdx.x % 32 == 0;
    Scores first;
    Probs probs;
    Softmax state;
    pipe.ring.wait_until_full();
    start_scores(queries, pipe.keys(), first);
    wgmma_wait<0>();
    pin_registers(first);
    const int ragged = p.keys - last_tile(p);
    if (ragged <= kFewKeys) begin<kFewKeys>(p.log2_scale, ragged, first, state, probs);
    else begin<kKeys>(p.log2_scale, ragged, first, state, probs);

    Sum sum = {};
    if ((kMode & 1) && last_tile(p)) wait_for_next(pipe.ring);
    HALO_NO_UNROLL for (int key = last_tile(p); key > 0; key -= kKeys) {
      const u32 values = pipe.keys() + kKeyBytes, emptied = pipe.ring.empty();
      pipe.ring.advance(kStages);
      if (!(kMode & 1)) pipe.ring.wait_until_full();
      Scores scores;
      if (kMode & 2) wait_for_turn(warpgroup);
      start_scores(opaque(queries), pipe.keys(), scores);
      start_sum(probs, values, sum);
      if (kMode & 2) give_turn(next(warpgroup));
      wgmma_wait<1>();
      pin_registers(scores);
      exponentiate<kKeys>(p.log2_scale, scores, state);
      pin_registers(scores);
      // A branch here also keeps the assembler from moving the wait above the exponentials.
      if ((kMode & 1) && key > kKeys) wait_for_next(pipe.ring);
      wgmma_wait<0>();
      pin_registers(sum);
      pin_registers(probs);
      barrier_arrive(emptied, leads);
      HALO_UNROLL for (int i = 0; i < kWidth / 2; ++i) sum[i] *= state.factor[i / 2 % 2];
      round<kKeys>(scores, probs);
    }
    start_sum(probs, pipe.keys() + kKeyBytes, sum);
    wgmma_wait<0>();
    pin_registers(sum);
    pin_registers(probs);
    barrier_arrive(pipe.ring.empty(), leads);
    pipe.ring.advance(kStages);
    store(p, out, top, state, sum);
  }

  // What a warpgroup past the last query does instead.
  HALO_DEVICE static void pass(const Params& p, Pipeline& pipe, int warpgroup) {
    HALO_NO_UNROLL for (int key = last_tile(p); key >= 0; key -= kKeys) {
      pipe.ring.wait_until_full();
      __syncwarp();
      barrier_arrive(pipe.ring.empty(), threadIdx.x % 32 == 0);
      pipe.ring.advance(kStages);
      if ((kMode & 2) && key) wait_for_turn(warpgroup), give_turn(next(warpgroup));
    }
  }

  HALO_DEVICE static void run(const Params& p) {
    extern __shared__ __align__(128) u8 shared[];
    const u32 barriers = shared_address(shared);
    Pipeline pipe{{barriers}, {barriers + kQueryStages * Ring::kBarrierBytes}};
    set_up_barriers(kQueryStages + kStages,
                    [&](u32 stage) { pipe.query_ring.template init<kWarpgroups>(stage, 1); });

    auto produce = [&p, pipe]() mutable {
      for_each_tile(p, [&](int batch, int head, int top) { load(p, pipe, batch, head, top); });
    };
    split_roles<32, kWarpgroups>(produce, [&](int warpgroup) {
      if ((kMode & 2) && warpgroup == kWarpgroups - 1) give_turn(0);
      for_each_tile(p, [&](int batch, int head, int top) {
        const u64 out = p.out + batch * p.batch_stride + head * p.head_stride;
        top += 64 * warpgroup;
        pipe.query_ring.wait_until_full();
        top < p.queries ? compute(p, pipe, warpgroup, out, top) : pass(p, pipe, warpgroup);
        barrier_arrive(pipe.query_ring.empty(), threadIdx.x % 32 == 0);
        pipe.query_ring.advance(kQueryStages);
      });
    });
  }
};

}  // namespace halo
