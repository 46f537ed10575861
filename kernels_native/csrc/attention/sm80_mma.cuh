// Exact attention with one very wide head, on mma.sync, under an online softmax.
//
// No warp can hold a whole head, so kSlices warps share kTiles x 16 queries, and each keeps its
// slice of their channels, and of their outputs' sums, in registers. Nothing is computed twice.
// Keys and values take turns in one ring, and a tile of keys takes two phases, a barrier before each:
//
//   1. The slices' partial scores are summed into probabilities, by a warp for each 8 queries.
//      Meanwhile every warp multiplies its queries by the next tile's keys.
//   2. Every warp hands over those partial scores, and multiplies the probabilities by the values.
//
// Slice s has channels 16 (s + kSlices i) to 16 more, for each step i.
#pragma once
#include "ptx/math.cuh"
#include "ptx/sm80.cuh"

namespace halo {

struct WideAttentionParams {
  static constexpr int kJobs = 16;
  // The first two are matrices with a row for each pixel: its query, key and value, side by side.
  u64 frames[kJobs], contexts[kJobs], outputs[kJobs];
  i32 queries, keys, dtype;
  float log2_scale;
};

template <int kChannels, int kSlices, int kTiles, int kKeys, int kStages, int kMode = 0>
struct AttentionMma {
  using Params = WideAttentionParams;
  static constexpr int kWarps = 8, kThreads = 32 * kWarps, kMinBlocks = 1;
  static constexpr int kQueries = kWarps / kSlices * kTiles * 16, kOctets = kQueries / 8;
  static constexpr int kSteps = kChannels / kSlices / 16, kKeySteps = kKeys / 16;
  static constexpr int kRowBytes = 2 * kChannels, kStageBytes = kKeys * kRowBytes;
  static constexpr int kKeysBetweenStores = 8192;
  static_assert(kChannels % 128 == 0 && kOctets <= kWarps);

  // What warps hand each other, by octet of queries. A lane has four of a query's 16 keys, those
  // that a product's fragments give it.
  struct Exchange {
    float2 scores[kSlices][kOctets][kKeys / 8][32];
    Vector probabilities[kOctets / 2][kKeySteps][32];
    float factors[kQueries];
    float2 totals[kQueries];
  };
  static constexpr int kRingBytes = kStages * kStageBytes;
  static constexpr int kSharedBytes = kRingBytes + sizeof(Exchange);

  using Queries = u32[kTiles][kSteps][4];
  using Scores = float[kTiles][2 * kKeySteps][4];
  using Sums = float[kTiles][2 * kSteps][4];

  // The online softmax's state, for the query that a thread has a part of.
  struct Softmax {
    float max;
    float sum;         // this thread's part
    float stored_sum;  // the part of the whole sum that the output already stands for
  };

  // Of a 16-byte chunk, swizzled so that eight rows of it share no bank.
  HALO_DEVICE static u32 place(int row, int chunk) {
    return row * kRowBytes + 16 * (chunk ^ row % 8);
  }
  HALO_DEVICE static u32 at_step(u32 first, int step) {
    return (first ^ 32 * kSlices * step % 128) + 32 * kSlices * step / 128 * 128;
  }

  HALO_DEVICE static int lane() { return threadIdx.x % 32; }
  HALO_DEVICE static int warp() { return threadIdx.x / 32; }
  HALO_DEVICE static int slice() { return warp() % kSlices; }
  HALO_DEVICE static int first_tile() { return warp() / kSlices * kTiles; }
  HALO_DEVICE static bool has_softmax() { return kOctets == kWarps || warp() < kOctets; }

  // The ring's order is keys 0, keys 1, values 0, keys 2, values 1, and so on.
  struct Ring {
    u32 base, stage, freed;

    // The turn that is `turn` after the values before `key`.
    HALO_DEVICE void fetch(const Params& p, int key, int turn, u32 to) const {
      const bool is_keys = turn % 2 || !turn;
      const int row = threadIdx.x / 16, chunk = threadIdx.x % 16;
      key += row + (is_keys ? (turn + 1) / 2 : turn / 2 - 1) * kKeys;
      const u64 from = p.contexts[blockIdx.y] + u64(u32(key)) * (3 * kRowBytes) + 16 * chunk +
                       (is_keys ? 1 : 2) * kRowBytes;
      HALO_UNROLL for (int i = 0; i < kKeys; i += 16) {
        HALO_UNROLL for (int byte = 0; byte < kRowBytes; byte += 256)
          copy_async(base + to + place(row, chunk) + i * kRowBytes + byte,
                     from + i * 3 * kRowBytes + byte, key + i < p.keys);
      }
      commit_copy_group();
    }

    // Waits for the next stage, and frees the one before it.
    HALO_DEVICE u32 next() {
      wait_for_copy_groups<kStages - 2>();
      __syncthreads();
      freed = stage;
      stage = stage + kStageBytes == kRingBytes ? 0 : stage + kStageBytes;
      return base + stage;
    }
    HALO_DEVICE void refill(const Params& p, int key, int turn) const {
      fetch(p, key, turn + kStages - 1, freed);
    }
  };

  HALO_DEVICE static void load_queries(const Params& p, Queries& queries) {
    HALO_UNROLL for (int octet = 0; octet < 2 * kTiles; ++octet) {
      const int query = blockIdx.x * kQueries + 16 * first_tile() + 8 * octet + lane() / 4;
      const u32* row = reinterpret_cast<const u32*>(p.frames[blockIdx.y]) +
                       i64(min(query, p.queries - 1)) * (3 * kChannels / 2) + 8 * slice() +
                       lane() % 4;
      HALO_UNROLL for (int i = 0; i < 2 * kSteps; ++i)
        queries[octet / 2][i / 2][i % 2 * 2 + octet % 2] = row[i / 2 * 8 * kSlices + i % 2 * 4];
    }
  }

  template <bool kIsBFloat>
  HALO_DEVICE static void multiply(float (&d)[4], const u32 (&a)[4], const u32* b) {
    mma_float<kIsBFloat>(d[0], d[1], d[2], d[3], a, b[0], b[1]);
  }

  template <bool kIsBFloat>
  HALO_DEVICE static void score(const Queries& queries, u32 stage, Scores& scores) {
    const u32 first = stage + place(lane() % 8 + lane() / 16 * 8, 2 * slice() + lane() / 8 % 2);
    HALO_UNROLL for (int step = 0; step < kSteps; ++step) {
      HALO_UNROLL for (int k = 0; k < kKeySteps; ++k) {
        u32 keys[4];
        load_matrices(at_step(first, step) + 16 * k * kRowBytes, keys);
        HALO_UNROLL for (int i = 0; i < 2 * kTiles; ++i)
          multiply<kIsBFloat>(scores[i / 2][2 * k + i % 2], queries[i / 2][step], keys + i % 2 * 2);
      }
    }
  }

  HALO_DEVICE static void hand_over(const Scores& scores, Exchange& exchange) {
    HALO_UNROLL for (int octet = 0; octet < 2 * kTiles; ++octet) {
      HALO_UNROLL for (int i = 0; i < kKeys / 8; ++i) {
        const float* pair = scores[octet / 2][i] + octet % 2 * 2;
        exchange.scores[slice()][2 * first_tile() + octet][i][lane()] =
            make_float2(pair[0], pair[1]);
      }
    }
  }

  // A thread's part of a tile's probabilities, short of their sum, and what rescales those before.
  struct Weights {
    u32 pairs[kKeys / 8];
    float factor;
  };

  // `left` keys remain, this tile's included.
  template <bool kIsBFloat>
  HALO_DEVICE static Weights online_softmax(float scale, int left, Softmax& state,
                                            const Exchange& exchange) {
    const float lowest = __uint_as_float(0xff800000u);
    const int own = left - lane() % 4 * 2;
    float2 scores[kKeys / 8];
    float new_max = state.max;
    HALO_UNROLL for (int i = 0; i < kKeys / 8; ++i) {
      float2 sum = exchange.scores[0][warp() % kOctets][i][lane()];
      HALO_UNROLL for (int s = 1; s < kSlices; ++s) {
        const float2 part = exchange.scores[s][warp() % kOctets][i][lane()];
        sum.x += part.x, sum.y += part.y;
      }
      scores[i] = make_float2(8 * i < own ? sum.x : lowest, 8 * i + 1 < own ? sum.y : lowest);
      new_max = fmaxf(new_max, fmaxf(scores[i].x, scores[i].y));
    }
    new_max = fmaxf(new_max, __shfl_xor_sync(kFullWarp, new_max, 1));
    new_max = fmaxf(new_max, __shfl_xor_sync(kFullWarp, new_max, 2));
    Weights weights;
    weights.factor = exp2_approx((state.max - new_max) * scale);
    state = {new_max, state.sum * weights.factor, state.stored_sum * weights.factor};
    HALO_UNROLL for (int i = 0; i < kKeys / 8; ++i) {
      const float low = exp2_approx((scores[i].x - new_max) * scale);
      const float high = exp2_approx((scores[i].y - new_max) * scale);
      state.sum += low + high;
      weights.pairs[i] = pack_pair<kIsBFloat>(low, high);
    }
    return weights;
  }

  HALO_DEVICE static void publish(const Weights& weights, Exchange& exchange) {
    if (lane() % 4 == 0) exchange.factors[threadIdx.x / 4] = weights.factor;
    HALO_UNROLL for (int i = 0; i < kKeys / 8; ++i)
      exchange.probabilities[warp() / 2][i / 2][lane()].pair[i % 2 * 2 + warp() % 2] =
          weights.pairs[i];
  }

  HALO_DEVICE static void rescale(const Exchange& exchange, Sums& sums) {
    float factors[2 * kTiles];
    bool has_moved = false;
    HALO_UNROLL for (int octet = 0; octet < 2 * kTiles; ++octet) {
      factors[octet] = exchange.factors[16 * first_tile() + 8 * octet + lane() / 4];
      has_moved |= factors[octet] != 1;
    }
    if (!__any_sync(kFullWarp, has_moved)) return;
    HALO_UNROLL for (int tile = 0; tile < kTiles; ++tile) {
      HALO_UNROLL for (int i = 0; i < 8 * kSteps; ++i)
        sums[tile][i / 4][i % 4] *= factors[2 * tile + i / 2 % 2];
    }
  }

  template <bool kIsBFloat>
  HALO_DEVICE static void accumulate(const Exchange& exchange, u32 stage, Sums& sums) {
    const u32 first = stage + place(lane() % 16, 2 * slice() + lane() / 16);
    HALO_UNROLL for (int k = 0; k < kKeySteps; ++k) {
      Vector probabilities[kTiles];
      HALO_UNROLL for (int tile = 0; tile < kTiles; ++tile)
        probabilities[tile] = exchange.probabilities[first_tile() + tile][k][lane()];
      HALO_UNROLL for (int step = 0; step < kSteps; ++step) {
        u32 values[4];
        load_matrices_transposed(at_step(first, step) + 16 * k * kRowBytes, values);
        HALO_UNROLL for (int i = 0; i < 2 * kTiles; ++i)
          multiply<kIsBFloat>(sums[i / 2][2 * step + i % 2], probabilities[i / 2].pair,
                              values + i % 2 * 2);
      }
    }
  }

  // Writes the result so far, and leaves in `sums` only what its rounding lost. Tensor cores round
  // their sums towards zero, which over all the keys of a 4K frame would lose a thousandth.
  template <bool kIsBFloat>
  HALO_DEVICE static void store(const Params& p, Softmax& state, Exchange& exchange, Sums& sums) {
    const int thread = fresh_thread_index();
    if (has_softmax()) {
      float total = state.sum + __shfl_xor_sync(kFullWarp, state.sum, 1);
      total += __shfl_xor_sync(kFullWarp, total, 2);
      if (thread % 4 == 0) exchange.totals[thread / 4] = make_float2(total, state.stored_sum);
      state.stored_sum = total;
    }
    __syncthreads();
    HALO_UNROLL for (int octet = 0; octet < 2 * kTiles; ++octet) {
      const int row = thread / 32 / kSlices * kTiles * 16 + 8 * octet + thread % 32 / 4;
      const int query = blockIdx.x * kQueries + row;
      if (query >= p.queries) continue;
      const float total = exchange.totals[row].x, stored_sum = exchange.totals[row].y;
      const float share = __fdividef(1, total);
      u32* out = reinterpret_cast<u32*>(p.outputs[blockIdx.y]) + i64(query) * (kChannels / 2) +
                 thread / 32 % kSlices * 8 + thread % 4;
      HALO_UNROLL for (int i = 0; i < 2 * kSteps; ++i) {
        u32& pair = out[i / 2 * 8 * kSlices + i % 2 * 4];
        float &low = sums[octet / 2][i][octet % 2 * 2], &high = sums[octet / 2][i][octet % 2 * 2 + 1];
        float stored[2];
        unpack_pair<kIsBFloat>(stored_sum != 0 ? pair : 0, stored[0], stored[1]);
        low += stored_sum * stored[0], high += stored_sum * stored[1];
        pair = pack_pair<kIsBFloat>(low * share, high * share);
        unpack_pair<kIsBFloat>(pair, stored[0], stored[1]);
        low -= total * stored[0], high -= total * stored[1];
      }
    }
  }

  template <bool kIsBFloat>
  HALO_DEVICE static void compute(const Params& p, u8* shared) {
    Exchange& exchange = *reinterpret_cast<Exchange*>(shared + kRingBytes);
    Ring ring{shared_address(shared), kRingBytes - kStageBytes};
    HALO_UNROLL for (int turn = 0; turn < kStages - 1; ++turn)
      ring.fetch(p, 0, turn, turn * kStageBytes);
    Queries queries;
    load_queries(p, queries);
    Scores first = {};
    score<kIsBFloat>(queries, ring.next(), first);
    ring.refill(p, 0, 0);
    hand_over(first, exchange);

    Softmax state{__uint_as_float(0xff800000u), 0, 0};
    Sums sums = {};
    HALO_NO_UNROLL for (int key = 0; key < p.keys;) {
      HALO_NO_UNROLL do {
        const u32 keys = ring.next();
        Scores scores = {};
        auto soft = [&] { return online_softmax<kIsBFloat>(p.log2_scale, p.keys - key, state, exchange); };
        const bool early = warp() < 4;
        if constexpr (kMode % 4 == 0) {
          ring.refill(p, key, 1);
          if (has_softmax()) publish(soft(), exchange);
          score<kIsBFloat>(queries, keys, scores);
        } else if constexpr (kMode % 4 == 1) {
          if (!(kMode & 4)) ring.refill(p, key, 1);
          const Weights weights = soft();
          score<kIsBFloat>(queries, keys, scores);
          if (has_softmax()) publish(weights, exchange);
          if (kMode & 4) ring.refill(p, key, 1);
        } else {
          if (!(kMode & 4) || early) ring.refill(p, key, 1);
          if (early) publish(soft(), exchange);
          score<kIsBFloat>(queries, keys, scores);
          if ((kMode & 4) && !early) ring.refill(p, key, 1);
          if (!early && has_softmax()) publish(soft(), exchange);
        }

        const u32 values = ring.next();
        const bool fetch_first = !(kMode & 4) || (kMode % 4 == 2 && early);
        const bool hand_first = !(kMode & 8) || (kMode % 4 == 2 && early);
        if (fetch_first) ring.refill(p, key, 2);
        if (hand_first) hand_over(scores, exchange);
        rescale(exchange, sums);
        accumulate<kIsBFloat>(exchange, values, sums);
        if (!fetch_first) ring.refill(p, key, 2);
        if (!hand_first) hand_over(scores, exchange);
        key += kKeys;
      } while (key < p.keys && key % kKeysBetweenStores);
      store<kIsBFloat>(p, state, exchange, sums);
    }
    wait_for_copies();
  }

  HALO_DEVICE static void run(const Params& p) {
    extern __shared__ __align__(128) u8 shared[];
    p.dtype == kBFloat ? compute<true>(p, shared) : compute<false>(p, shared);
  }
};

}  // namespace halo
