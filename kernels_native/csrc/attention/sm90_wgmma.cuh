// Exact attention with one very wide head, for sm_90. Scores stay in registers, under a running
// maximum. One thread loads, and two computing warpgroups each own 64 of a block's 128 queries.
//
// Registers hold the sums of half the channels, so two blocks compute the same scores. Queries stay
// in shared memory. Keys and values pass through one ring, 64 channels a stage; the two blocks of a
// cluster have neighbouring queries, and each fetch half of a stage for both.
#pragma once
#include "ptx/math.cuh"
#include "ptx/sm90.cuh"

namespace halo {

struct AttentionParams {
  static constexpr int kJobs = 4;
  // Both are matrices with a row for each pixel: its query, key and value, side by side.
  TensorMap query_maps[kJobs], context_maps[kJobs];
  u64 outputs[kJobs];
  i32 queries, keys, dtype;
  float log2_scale;
};
static_assert(sizeof(AttentionParams) == 1088, "_attention_launch.py packs this layout");

template <int kChannels>
struct AttentionWgmma {
  using Params = AttentionParams;
  static constexpr int kThreads = 384, kMinBlocks = 1;
  static constexpr int kQueries = 128, kKeys = 128, kChunk = 64, kOutputs = kChannels / 2;
  static constexpr int kKeysBetweenStores = 8192;
  static constexpr int kChunks = kChannels / kChunk, kOutputChunks = kOutputs / kChunk;
  static constexpr int kQueryBytes = kQueries * 2 * kChunk, kStageBytes = kKeys * 2 * kChunk;
  static constexpr int kStages = (224 * 1024 - kChunks * kQueryBytes) / kStageBytes;
  using Scores = float[kKeys / 2];
  using Weights = u32[kKeys / 4];
  using Sum = float[kOutputs / 2];

  // Shared memory: 256 bytes of barriers, then the queries from the next multiple of 1024, then
  // the stages.
  struct Pipeline {
    u32 base;
    Ring ring;

    HALO_DEVICE u32 queries_full() const { return base + 16 * kStages; }
    HALO_DEVICE u32 full() const { return base + 16 * ring.index; }
    HALO_DEVICE u32 empty() const { return full() + 8; }
    HALO_DEVICE u32 queries() const { return (base + 256 + 1023) & ~1023u; }
    HALO_DEVICE u32 stage() const {
      return queries() + kChunks * kQueryBytes + ring.index * kStageBytes;
    }
  };

  // Of the two rows that a thread has a part of: the largest score so far, its part of the
  // weights' total, and the weight of what the output already holds.
  struct Rows {
    float largest[2], total[2], stored[2];
  };

  HALO_DEVICE static void load(const Params& p, Pipeline& pipe) {
    barrier_expect(pipe.queries_full(), kChunks * kQueryBytes);
    HALO_NO_UNROLL for (int chunk = 0; chunk < kChunks; ++chunk)
      copy_rows(pipe.queries() + chunk * kQueryBytes, &p.query_maps[blockIdx.z],
                pipe.queries_full(), chunk * kChunk, blockIdx.x * kQueries);
    const int half = blockIdx.x & 1;
    HALO_NO_UNROLL for (int key = 0; key < p.keys; key += kKeys) {
      HALO_NO_UNROLL for (int chunk = 0; chunk < kChunks + kOutputChunks; ++chunk) {
        const int column = kChannels + chunk * kChunk + (chunk >= kChunks) * blockIdx.y * kOutputs;
        barrier_wait(pipe.empty(), pipe.ring.parity ^ 1);
        barrier_expect(pipe.full(), kStageBytes);
        copy_rows_to_both(pipe.stage() + half * (kStageBytes / 2), &p.context_maps[blockIdx.z],
                          pipe.full(), column, key + half * (kKeys / 2));
        pipe.ring.advance(kStages);
      }
    }
    // The other block arrives at our barriers until its last product, so we must outlive that.
    HALO_NO_UNROLL for (int i = 0; i < kStages; ++i) {
      barrier_wait(pipe.empty(), pipe.ring.parity ^ 1);
      pipe.ring.advance(kStages);
    }
  }

  // Calls `multiply(index, descriptor)` on each of the next stages, and frees them.
  template <int kCount, class Multiply>
  HALO_DEVICE static void consume(Pipeline& pipe, Multiply multiply) {
    const u32 lane = threadIdx.x % 32;
    u32 in_flight = 0;
    HALO_UNROLL for (int i = 0; i < kCount; ++i) {
      barrier_wait(pipe.full(), pipe.ring.parity);
      wgmma_fence();
      multiply(i, swizzled_rows_descriptor(pipe.stage()));
      wgmma_commit();
      if (i) {
        wgmma_wait<1>();
        barrier_arrive_at(in_flight, lane, lane < 2);
      }
      in_flight = pipe.empty();
      pipe.ring.advance(kStages);
    }
    wgmma_wait<0>();
    barrier_arrive_at(in_flight, lane, lane < 2);
  }

  // Turns scores into weights, and brings what was summed so far to the same scale.
  template <bool kIsBFloat>
  HALO_DEVICE static void weigh(float scale, Scores& scores, Rows& rows, Sum& sum,
                                Weights& weights) {
    float factors[2];
    HALO_UNROLL for (int row = 0; row < 2; ++row) {
      float largest = rows.largest[row];
      HALO_UNROLL for (int i = 2 * row; i < kKeys / 2; i += 4)
        largest = fmaxf(largest, fmaxf(scores[i], scores[i + 1]));
      largest = fmaxf(largest, __shfl_xor_sync(kFullWarp, largest, 1));
      largest = fmaxf(largest, __shfl_xor_sync(kFullWarp, largest, 2));
      factors[row] = exp2_approx((rows.largest[row] - largest) * scale);
      rows.largest[row] = largest;
      rows.total[row] *= factors[row];
      rows.stored[row] *= factors[row];
    }
    if (__any_sync(kFullWarp, factors[0] != 1 || factors[1] != 1)) {
      HALO_UNROLL for (int i = 0; i < kOutputs / 2; ++i) sum[i] *= factors[i / 2 % 2];
    }
    HALO_UNROLL for (int i = 0; i < kKeys / 4; ++i) {
      const float low = exp2_approx((scores[2 * i] - rows.largest[i % 2]) * scale);
      const float high = exp2_approx((scores[2 * i + 1] - rows.largest[i % 2]) * scale);
      rows.total[i % 2] += low + high;
      weights[i] = pack_pair<kIsBFloat>(low, high);
    }
  }

  // Writes the result so far, and leaves in `sum` only what its rounding lost. Tensor cores round
  // their sums towards zero, which over all the keys of a 4K frame would lose a thousandth.
  template <bool kIsBFloat>
  HALO_DEVICE static void store(const Params& p, Rows& rows, Sum& sum) {
    HALO_UNROLL for (int row = 0; row < 2; ++row) {
      float total = rows.total[row];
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
          unpack_pair<kIsBFloat>(rows.stored[row] != 0 ? out[i] : 0, stored[0], stored[1]);
          low += rows.stored[row] * stored[0], high += rows.stored[row] * stored[1];
          out[i] = pack_pair<kIsBFloat>(low * share, high * share);
          unpack_pair<kIsBFloat>(out[i], stored[0], stored[1]);
          low -= total * stored[0], high -= total * stored[1];
        }
      }
      rows.stored[row] = total;
    }
  }

  template <bool kIsBFloat>
  HALO_DEVICE static void compute(const Params& p, Pipeline& pipe, int group) {
    const float lowest = __uint_as_float(0xff800000u);
    Rows rows{{lowest, lowest}, {}, {}};
    Sum sum = {};
    barrier_wait(pipe.queries_full(), 0);
    HALO_NO_UNROLL for (int left = p.keys; left > 0; left -= kKeys) {
      Scores scores = {};
      pin_registers(scores);
      consume<kChunks>(pipe, [&](int chunk, u64 keys) {
        // Or the compiler keeps every step's descriptor in registers, and spills.
        const u32 address = opaque(pipe.queries() + group * (kQueryBytes / 2));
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

      Weights weights;
      weigh<kIsBFloat>(p.log2_scale, scores, rows, sum, weights);
      pin_registers(sum);
      pin_registers(weights);
      consume<kOutputChunks>(pipe, [&](int chunk, u64 values) {
        HALO_UNROLL for (int step = 0; step < kKeys / 16; ++step)
          wgmma_from_registers<kIsBFloat>(sum + chunk * (kChunk / 2), weights + 4 * step,
                                          values + step * 2 * kChunk);
      });
      pin_registers(sum);
      if (u32(left - 1) % kKeysBetweenStores < kKeys) store<kIsBFloat>(p, rows, sum);
    }
  }

  HALO_DEVICE static void run(const Params& p) {
    extern __shared__ __align__(128) u8 shared[];
    Pipeline pipe{shared_address(shared)};
    if (threadIdx.x <= kStages) {
      barrier_init(pipe.full() + 16 * threadIdx.x, 1);
      barrier_init(pipe.empty() + 16 * threadIdx.x, 16);
      barrier_init_fence();
    }
    cluster_sync();

    const int group = __shfl_sync(kFullWarp, threadIdx.x / 128, 0);
    if (group == 2) {
      release_registers<24>();
      if (threadIdx.x == 256) load(p, pipe);
    } else {
      claim_registers<240>();
      p.dtype == kBFloat ? compute<true>(p, pipe, group) : compute<false>(p, pipe, group);
    }
  }
};

}  // namespace halo
