// The convolution's implicit GEMM (params.cuh) on wgmma and TMA, for sm_90. It is persistent, and
// each consumer warpgroup owns eight columns of the tile: one wgmma's M is 8 x 8 pixels.
//
// Pixels arrive once per 32-channel chunk, with their border, in a 64-byte swizzled box; each tap
// is a shifted descriptor into it. Weights arrive a column of taps at a time, on a ring of their
// own; the blocks of a cluster work on neighbouring tiles and each fetch a share of them for all.
#pragma once
#include "conv/epilogue.cuh"
#include "conv/winograd.cuh"
#include "pipeline_sm90.cuh"

namespace halo {

// kParks: F(4,3) keeps one of its four sets of sums in shared memory, as it must if they outgrow
// the registers.
template <int kChannels, int kRows, int kWinogradM, bool kParks>
struct ConvWgmma {
  using Params = ConvParams;
  static constexpr int kThreads = kPipelineThreads, kMinBlocks = 1;
  static constexpr int kFragments = kRows / 8;
  static constexpr int kTapBytes = kChannels * kChunkBytes;
  static constexpr int kMaxStages = 16;
  // With more of a thread's registers taken, an epilogue in one piece would spill.
  static constexpr int kMaxLiveAccumulators = kParks && kChannels < 128 ? 112 : 160;
  using Epilogue = ConvEpilogue<kChannels, kFragments, 8, 1, 0, kWinogradM == 1>;
  using Sum = float[Epilogue::kSize];
  static constexpr int kConsumerThreads = kConsumers * kWarpgroupThreads;
  static constexpr int kParkedBytes = kParks ? kConsumerThreads * sizeof(Sum) : 0;
  static_assert(!kParks || kWinogradM == 4);

  // Shared memory: the barriers of both rings, the parked sums, then the stages of both rings. The
  // launcher sizes those.
  static constexpr int kRingBarrierBytes = kMaxStages * Ring::kBarrierBytes;
  static constexpr int kBytesBeforeStages = 2048;
  static_assert(2 * kRingBarrierBytes + kStageAlignment <= kBytesBeforeStages);

  struct Pipeline {
    Ring pixels, weights;

    HALO_DEVICE explicit Pipeline(u32 base) : pixels{base}, weights{base + kRingBarrierBytes} {}
    HALO_DEVICE u32 stages() const {
      return align_for_stages(pixels.barriers + 2 * kRingBarrierBytes + kParkedBytes);
    }
    HALO_DEVICE u32 pixel_stage(const Params& p) const {
      return stages() + pixels.index * p.pixel_stage_bytes;
    }
    HALO_DEVICE u32 weight_stage(const Params& p) const {
      return stages() + p.pixel_stages * p.pixel_stage_bytes + weights.index * p.weight_stage_bytes;
    }
  };

  template <class Visit>
  HALO_DEVICE static void for_each_tile(const Params& p, Visit visit) {
    const Cluster cluster(p.cluster);
    const u32 count = p.channel_tiles * p.job_count * cluster.covering(p.pixel_tiles);
    HALO_NO_UNROLL for (u32 index = cluster.index(); index < count; index += cluster.count())
      visit(ConvTile(p, index, kRows, p.cluster, cluster.rank()));
  }

  HALO_DEVICE static void load(const Params& p, Pipeline& pipe, const ConvTile& tile,
                               const ConvSegment& segment) {
    const ConvSource& source = p.sources[segment.source];
    const int x = tile.x * source.step_x + segment.x, y = tile.y * source.step_y + segment.y;
    const u32 bytes = segment.rows * kTapBytes;
    u64 weights = segment.weights + u64(tile.channel_tile) * segment.tile_pitch;
    HALO_NO_UNROLL for (int chunk = 0; chunk < segment.chunks; ++chunk) {
      pipe.pixels.acquire(source.box_rows * kBoxRowBytes);
      copy_box(pipe.pixel_stage(p), &p.maps[segment.source], pipe.pixels.full(), chunk * kChunk, x,
               y, segment.frame);
      pipe.pixels.advance(p.pixel_stages);

      HALO_NO_UNROLL for (int dx = 0; dx < segment.columns; ++dx, weights += bytes) {
        pipe.weights.acquire(bytes);
        if (p.cluster == 1) {
          copy_bulk(pipe.weight_stage(p), weights, bytes, pipe.weights.full());
        } else {
          const u32 share = (blockIdx.x & 1) * (bytes / 2);
          copy_bulk_to_blocks(pipe.weight_stage(p) + share, weights + share, bytes / 2,
                              pipe.weights.full(), 0b11);
        }
        pipe.weights.advance(p.weight_stages);
      }
    }
  }

  // The stages of the products still in flight, handed back once the next group has been issued.
  struct InFlight {
    u32 pixels = 0, weights = 0;

    HALO_DEVICE void release(const Params& p) const {
      const u32 lane = threadIdx.x % 32;
      barrier_arrive(pixels, pixels && lane == 0);
      barrier_arrive_at(weights, lane, weights && lane < p.cluster);
    }
  };

  template <int kTapRows, bool kIsBFloat>
  HALO_DEVICE static void add_taps(const Params& p, Pipeline& pipe, const ConvSegment& segment,
                                   int warpgroup, Sum& sum) {
    InFlight in_flight;
    pin_registers(sum);
    HALO_NO_UNROLL for (int chunk = 0; chunk < segment.chunks; ++chunk) {
      pipe.pixels.wait_until_full();
      HALO_NO_UNROLL for (int dx = 0; dx < segment.columns; ++dx) {
        const u32 corner = pipe.pixel_stage(p) + (8 * warpgroup + dx) * kChunkBytes;
        const u64 a = matrix_descriptor(corner, 16, kBoxRowBytes, true);
        const u64 b = matrix_descriptor(pipe.weight_stage(p), 16 * kChannels, 128, false);
        pipe.weights.wait_until_full();
        wgmma_fence();
        HALO_UNROLL for (int step = 0; step < 2 * kTapRows; ++step) {
          HALO_UNROLL for (int f = 0; f < kFragments; ++f) {
            const int shift = (8 * f + step / 2) * kBoxRowBytes + step % 2 * 32;
            wgmma<kChannels, kIsBFloat>(sum + f * (kChannels / 2), a + shift / 16,
                                        b + step * (kTapBytes / 32));
          }
        }
        wgmma_commit();
        wgmma_wait<1>();
        in_flight.release(p);
        in_flight = {0, pipe.weights.empty()};
        pipe.weights.advance(p.weight_stages);
      }
      in_flight.pixels = pipe.pixels.empty();
      pipe.pixels.advance(p.pixel_stages);
    }
    wgmma_wait<0>();
    in_flight.release(p);
    pin_registers(sum);
  }

  HALO_DEVICE static void compute(const Params& p, Pipeline& pipe, const ConvTile& tile,
                                  int warpgroup) {
    const ConvJob& job = p.jobs[tile.job];
    auto epilogue = [&] {
      const int thread = fresh_thread_index(), warp = thread / 32;
      return Epilogue{thread, tile.y + warp % 4 * 2, tile.x + warp / 4 * 8 + thread % 32 / 4,
                      tile.channel_tile * kChannels, tile.pixel_tile * kTileWarps + warp};
    };
    auto accumulate = [&](auto kinds, int phase, Sum& sum) {
      if (phase == kWinogradM - 1) {
        HALO_NO_UNROLL for (int f = 0; f < kWinogradM; ++f) epilogue().prefetch(p, job.residual[f]);
      }
      HALO_NO_UNROLL for (int s = job.phase_begin[phase]; s < job.phase_begin[phase + 1]; ++s) {
        with_taps<decltype(kinds)::value>(p.segments[s], [&](auto taps) {
          using Shape = decltype(taps);
          add_taps<Shape::kRows, Shape::kIsBFloat>(p, pipe, p.segments[s], warpgroup, sum);
        });
      }
    };
    auto store = [&](int turn, Sum& sum) {
      const int frame = frame_at(kWinogradM, turn);
      const int live_sets = kWinogradM - turn - (kParks && turn == 0);
      const bool few_registers = live_sets * Epilogue::kSize > kMaxLiveAccumulators;
      // An odd count of tiles leaves the last cluster one that only shares the loading.
      if (tile.pixel_tile < p.pixel_tiles)
        Epilogue::store(p, job, frame, few_registers, epilogue, sum);
    };
    if constexpr (kParks) {
      auto parked = [] {
        extern __shared__ __align__(128) u8 shared[];
        return reinterpret_cast<float4*>(shared + 2 * kRingBarrierBytes) + fresh_thread_index();
      };
      run_wide_job<Epilogue::kSize, kConsumerThreads>(p, parked, accumulate, store);
    } else {
      run_job<kWinogradM, Epilogue::kSize>(p, accumulate, store);
    }
  }

  HALO_DEVICE static Pipeline set_up(const Params& p) {
    extern __shared__ __align__(128) u8 shared[];
    Pipeline pipe(shared_address(shared));
    set_up_barriers(kMaxStages, [&](u32 stage) {
      pipe.pixels.init(stage, 1);
      pipe.weights.init(stage, p.cluster);
    });
    return pipe;
  }

  // `await(tile)` returns once the tile's pixels may be read.
  template <class Await>
  HALO_DEVICE static void produce(const Params& p, Pipeline& pipe, Await await) {
    for_each_tile(p, [&](const ConvTile& tile) {
      await(tile);
      const ConvJob& job = p.jobs[tile.job];
      constexpr int kPhases = phase_count(kWinogradM);
      HALO_NO_UNROLL for (int s = job.phase_begin[0]; s < job.phase_begin[kPhases]; ++s)
        load(p, pipe, tile, p.segments[s]);
    });
    pipe.weights.drain(p.weight_stages);
  }

  // The second warpgroup starts late and stays late, so that each one's epilogue falls where the
  // other has the tensor cores.
  HALO_DEVICE static void consume(const Params& p, Pipeline& pipe, int warpgroup) {
    if (warpgroup == 1) {
      pipe.weights.wait_until_full();
      for (const i64 start = clock64(); clock64() - start < p.stagger_cycles;) {}
    }
    for_each_tile(p, [&](const ConvTile& tile) { compute(p, pipe, tile, warpgroup); });
  }

  HALO_DEVICE static void run(const Params& p) {
    Pipeline pipe = set_up(p);
    split_roles<24>([&] { produce(p, pipe, [](const ConvTile&) {}); },
                    [&](int warpgroup) { consume(p, pipe, warpgroup); });
  }
};

}  // namespace halo
