// Exact attention with one very wide head, for sm_90: FlashAttention-style, with the output's
// channels (D) split across two blocks. Scores stay in registers, under an online softmax. Each
// consumer warpgroup owns 64 of a block's 128 queries.
//
// Registers hold the sums of half the channels, so both blocks compute the same scores. Queries
// stay in shared memory. Keys and values pass through one ring, 64 channels a stage; the two blocks
// of a cluster have neighbouring queries, and each fetch half of a stage for both.
#pragma once
#include "pipeline_sm90.cuh"
#include "ptx/math.cuh"

namespace halo {

struct AttentionParams {
  static constexpr int kJobs = 4;
  // Both are matrices with a row for each pixel: its query, key and value, side by side.
  TensorMap query_maps[kJobs], context_maps[kJobs];
  u64 outputs[kJobs];
  i32 queries, keys, dtype;
  float log2_scale;
};

template <int kChannels>
struct AttentionWgmma {
  using Params = AttentionParams;
  static constexpr int kThreads = kPipelineThreads, kMinBlocks = 1;
  static constexpr int kQueries = 128, kKeys = 128, kChunk = 64, kOutputs = kChannels / 2;
  static constexpr int kKeysBetweenStores = 8192, kCluster = 2;
  static constexpr int kChunks = kChannels / kChunk, kOutputChunks = kOutputs / kChunk;
  static constexpr int kQueryBytes = kQueries * 2 * kChunk, kStageBytes = kKeys * 2 * kChunk;
  static constexpr int kStages = (224 * 1024 - kChunks * kQueryBytes) / kStageBytes;
  using Scores = float[kKeys / 2];
  using Probs = u32[kKeys / 4];
  using Sum = float[kOutputs / 2];

  // Shared memory: the barriers, then the queries, then the stages.
  static constexpr int kBarrierBytes = 256;
  static constexpr int kSharedBytes =
      2 * kStageAlignment + kChunks * kQueryBytes + kStages * kStageBytes;
  static_assert((kStages + 1) * Ring::kBarrierBytes <= kBarrierBytes);
  static_assert(kBarrierBytes <= kStageAlignment);

  struct Pipeline {
    Ring ring;

    // The queries load once, on the barrier of one stage more than the ring has.
    HALO_DEVICE u32 queries_full() const { return ring.barrier(kStages, Ring::kFull); }
    HALO_DEVICE u32 queries() const { return align_for_stages(ring.barriers + kBarrierBytes); }
    HALO_DEVICE u32 stage() const {
      return align_for_stages(ring.barriers + kBarrierBytes + kChunks * kQueryBytes) +
             ring.index * kStageBytes;
    }
  };

  // The online softmax's state, for the two rows that a thread has a part of.
  struct Softmax {
    float row_max[2];
    float row_sum[2];     // this thread's part
    float stored_sum[2];  // the part of the whole sum that the output already stands for
  };

  HALO_DEVICE static void load(const Params& p, Pipeline& pipe) {
    barrier_expect(pipe.queries_full(), kChunks * kQueryBytes);
    HALO_NO_UNROLL for (int chunk = 0; chunk < kChunks; ++chunk)
      copy_rows(pipe.queries() + chunk * kQueryBytes, &p.query_maps[blockIdx.z],
                pipe.queries_full(), chunk * kChunk, blockIdx.x * kQueries);
    const int rank = blockIdx.x & 1;
    HALO_NO_UNROLL for (int key = 0; key < p.keys; key += kKeys) {
      HALO_NO_UNROLL for (int chunk = 0; chunk < kChunks + kOutputChunks; ++chunk) {
        const int column = kChannels + chunk * kChunk + (chunk >= kChunks) * blockIdx.y * kOutputs;
        pipe.ring.acquire(kStageBytes);
        copy_rows_to_both(pipe.stage() + rank * (kStageBytes / 2), &p.context_maps[blockIdx.z],
                          pipe.ring.full(), column, key + rank * (kKeys / 2));
        pipe.ring.advance(kStages);
      }
    }
    pipe.ring.drain(kStages);
  }

  // Calls `multiply(index, descriptor)` on each of the next stages, and frees them.
  template <int kCount, class Multiply>
  HALO_DEVICE static void consume(Pipeline& pipe, Multiply multiply) {
    const u32 lane = threadIdx.x % 32;
    u32 in_flight = 0;
    HALO_UNROLL for (int i = 0; i < kCount; ++i) {
      pipe.ring.wait_until_full();
      wgmma_fence();
      multiply(i, swizzled_rows_descriptor(pipe.stage()));
      wgmma_commit();
      if (i) {
        wgmma_wait<1>();
        barrier_arrive_at(in_flight, lane, lane < kCluster);
      }
      in_flight = pipe.ring.empty();
      pipe.ring.advance(kStages);
    }
    wgmma_wait<0>();
    barrier_arrive_at(in_flight, lane, lane < kCluster);
  }

  // Turns scores into probabilities short of their sum, and rescales what was summed so far.
  template <bool kIsBFloat>
  HALO_DEVICE static void online_softmax(float scale, Scores& scores, Softmax& state, Sum& sum,
                                         Probs& probs) {
    float factors[2];
    HALO_UNROLL for (int row = 0; row < 2; ++row) {
      float new_max = state.row_max[row];
      HALO_UNROLL for (int i = 2 * row; i < kKeys / 2; i += 4)
        new_max = fmaxf(new_max, fmaxf(scores[i], scores[i + 1]));
      new_max = fmaxf(new_max, __shfl_xor_sync(kFullWarp, new_max, 1));
      new_max = fmaxf(new_max, __shfl_xor_sync(kFullWarp, new_max, 2));
      factors[row] = exp2_approx((state.row_max[row] - new_max) * scale);
      state.row_max[row] = new_max;
      state.row_sum[row] *= factors[row];
      state.stored_sum[row] *= factors[row];
    }
    if (__any_sync(kFullWarp, factors[0] != 1 || factors[1] != 1)) {
      HALO_UNROLL for (int i = 0; i < kOutputs / 2; ++i) sum[i] *= factors[i / 2 % 2];
    }
    HALO_UNROLL for (int i = 0; i < kKeys / 4; ++i) {
      const float low = exp2_approx((scores[2 * i] - state.row_max[i % 2]) * scale);
      const float high = exp2_approx((scores[2 * i + 1] - state.row_max[i % 2]) * scale);
      state.row_sum[i % 2] += low + high;
      probs[i] = pack_pair<kIsBFloat>(low, high);
    }
  }

  // Writes the result so far, and leaves in `sum` only what its rounding lost. Tensor cores round
  // their sums towards zero, which over all the keys of a 4K frame would lose a thousandth.
  template <bool kIsBFloat>
  HALO_DEVICE static void store(const Params& p, Softmax& state, Sum& sum) {
    HALO_UNROLL for (int row = 0; row < 2; ++row) {
      float total = state.row_sum[row];
      total += __shfl_xor_sync(kFullWarp, total, 1);
      total += __shfl_xor_sync(kFullWarp, total, 2);
      const float share = __fdividef(1, total);
      const int query =
          blockIdx.x * kQueries + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * row;
      u32* out = reinterpret_cast<u32*>(p.outputs[blockIdx.z]) + i64(query) * (kChannels / 2) +
                 blockIdx.y * (kOutputs / 2) + threadIdx.x % 4;
      if (query < p.queries) {
        HALO_UNROLL for (int i = 0; i < kOutputs / 2; i += 4) {
          float &low = sum[i + 2 * row], &high = sum[i + 2 * row + 1], stored[2];
          unpack_pair<kIsBFloat>(state.stored_sum[row] != 0 ? out[i] : 0, stored[0], stored[1]);
          low += state.stored_sum[row] * stored[0], high += state.stored_sum[row] * stored[1];
          out[i] = pack_pair<kIsBFloat>(low * share, high * share);
          unpack_pair<kIsBFloat>(out[i], stored[0], stored[1]);
          low -= total * stored[0], high -= total * stored[1];
        }
      }
      state.stored_sum[row] = total;
    }
  }

  template <bool kIsBFloat>
  HALO_DEVICE static void compute(const Params& p, Pipeline& pipe, int warpgroup) {
    const float lowest = __uint_as_float(0xff800000u);
    Softmax state{{lowest, lowest}, {}, {}};
    Sum sum = {};
    barrier_wait(pipe.queries_full(), 0);
    HALO_NO_UNROLL for (int left = p.keys; left > 0; left -= kKeys) {
      Scores scores = {};
      pin_registers(scores);
      consume<kChunks>(pipe, [&](int chunk, u64 keys) {
        // Or the compiler keeps every step's descriptor in registers, and spills.
        const u32 address = opaque(pipe.queries() + warpgroup * (kQueryBytes / 2));
        const u64 queries = swizzled_rows_descriptor(address + chunk * kQueryBytes);
        HALO_UNROLL for (int step = 0; step < kChunk / 16; ++step)
          wgmma<kKeys, kIsBFloat>(scores, queries + 2 * step, keys + 2 * step);
      });
      pin_registers(scores);
      if (left < kKeys) {
        const int own = left - 2 * int(threadIdx.x % 4);
        HALO_UNROLL for (int i = 0; i < kKeys / 2; ++i)
          if (i / 4 * 8 + i % 2 >= own) scores[i] = lowest;
      }

      Probs probs;
      online_softmax<kIsBFloat>(p.log2_scale, scores, state, sum, probs);
      pin_registers(sum);
      pin_registers(probs);
      consume<kOutputChunks>(pipe, [&](int chunk, u64 values) {
        HALO_UNROLL for (int step = 0; step < kKeys / 16; ++step)
          wgmma_from_registers<kIsBFloat>(sum + chunk * (kChunk / 2), probs + 4 * step,
                                          values + step * 2 * kChunk);
      });
      pin_registers(sum);
      if (u32(left - 1) % kKeysBetweenStores < kKeys) store<kIsBFloat>(p, state, sum);
    }
  }

  HALO_DEVICE static void run(const Params& p) {
    extern __shared__ __align__(128) u8 shared[];
    Pipeline pipe{{shared_address(shared)}};
    set_up_barriers(kStages + 1, [&](u32 stage) { pipe.ring.init(stage, kCluster); });
    split_roles<24>([&] { load(p, pipe); }, [&](int warpgroup) {
      p.dtype == kBFloat ? compute<true>(p, pipe, warpgroup) : compute<false>(p, pipe, warpgroup);
    });
  }
};

}  // namespace halo
