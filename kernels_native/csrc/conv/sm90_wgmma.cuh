// The convolution on wgmma and TMA, for sm_90: persistent, with one loading thread and two
// computing warpgroups that each own eight columns of the tile.
//
// Pixels arrive once per 32-channel chunk, with their border, in a 64-byte swizzled box; each tap
// is a shifted descriptor into it. Weights arrive a column of taps at a time, on a ring of their
// own; the blocks of a cluster work on neighbouring tiles and each fetch a share of them for all.
#pragma once
#include "conv/epilogue.cuh"
#include "conv/winograd.cuh"
#include "ptx/sm90.cuh"

namespace halo {

template <int kChannels, int kRows, int kFrames>
struct ConvWgmma {
  using Params = ConvParams;
  static constexpr int kThreads = 384, kMinBlocks = 1;
  static constexpr int kBlocks = kRows / 8;
  static constexpr int kTapBytes = kChannels * kChunkBytes;
  static constexpr int kMaxStages = 16;
  using Epilogue = ConvEpilogue<kChannels, kBlocks, 8, 1, 0, kFrames == 1>;
  using Sum = float[Epilogue::kSize];

  // Shared memory: 512 bytes of barriers, then both rings from the next multiple of 1024.
  struct Pipeline {
    u32 base;
    Ring pixel_ring, weight_ring;

    HALO_DEVICE u32 barrier(int kind, u32 stage) const {
      return base + 8 * (kind * kMaxStages + stage);
    }
    HALO_DEVICE u32 pixels_full() const { return barrier(0, pixel_ring.index); }
    HALO_DEVICE u32 pixels_empty() const { return barrier(1, pixel_ring.index); }
    HALO_DEVICE u32 weights_full() const { return barrier(2, weight_ring.index); }
    HALO_DEVICE u32 weights_empty() const { return barrier(3, weight_ring.index); }
    HALO_DEVICE u32 rings() const { return (base + 512 + 1023) & ~1023u; }
    HALO_DEVICE u32 pixels(const Params& p) const {
      return rings() + pixel_ring.index * p.pixel_stage_bytes;
    }
    HALO_DEVICE u32 weights(const Params& p) const {
      return rings() + p.pixel_stages * p.pixel_stage_bytes +
             weight_ring.index * p.weight_stage_bytes;
    }
  };

  template <class Visit>
  HALO_DEVICE static void for_each_tile(const Params& p, Visit visit) {
    const int shift = p.cluster / 2;
    const u32 count = p.channel_tiles * p.job_count * ((p.pixel_tiles + shift) >> shift);
    HALO_NO_UNROLL for (u32 index = blockIdx.x >> shift; index < count; index += gridDim.x >> shift)
      visit(ConvTile(p, index, kRows, p.cluster, blockIdx.x & shift));
  }

  HALO_DEVICE static void load(const Params& p, Pipeline& pipe, const ConvTile& tile,
                               const ConvSegment& segment) {
    const ConvSource& source = p.sources[segment.source];
    const int x = tile.x * source.step_x + segment.x, y = tile.y * source.step_y + segment.y;
    const u32 bytes = segment.rows * kTapBytes;
    u64 weights = segment.weights + u64(tile.channel_tile) * segment.tile_pitch;
    HALO_NO_UNROLL for (int chunk = 0; chunk < segment.chunks; ++chunk) {
      barrier_wait(pipe.pixels_empty(), pipe.pixel_ring.parity ^ 1);
      barrier_expect(pipe.pixels_full(), source.box_rows * kBoxRowBytes);
      copy_box(pipe.pixels(p), &p.maps[segment.source], pipe.pixels_full(), chunk * kChunk, x, y,
               segment.frame);
      pipe.pixel_ring.advance(p.pixel_stages);

      HALO_NO_UNROLL for (int dx = 0; dx < segment.columns; ++dx, weights += bytes) {
        barrier_wait(pipe.weights_empty(), pipe.weight_ring.parity ^ 1);
        barrier_expect(pipe.weights_full(), bytes);
        if (p.cluster == 1) {
          copy_bulk(pipe.weights(p), weights, bytes, pipe.weights_full());
        } else {
          const u32 share = (blockIdx.x & 1) * (bytes / 2);
          copy_bulk_to_blocks(pipe.weights(p) + share, weights + share, bytes / 2,
                              pipe.weights_full(), 0b11);
        }
        pipe.weight_ring.advance(p.weight_stages);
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
                                   int group, Sum& sum) {
    InFlight in_flight;
    pin_registers(sum);
    HALO_NO_UNROLL for (int chunk = 0; chunk < segment.chunks; ++chunk) {
      barrier_wait(pipe.pixels_full(), pipe.pixel_ring.parity);
      HALO_NO_UNROLL for (int dx = 0; dx < segment.columns; ++dx) {
        const u32 corner = pipe.pixels(p) + (8 * group + dx) * kChunkBytes;
        const u64 a = matrix_descriptor(corner, 16, kBoxRowBytes, true);
        const u64 b = matrix_descriptor(pipe.weights(p), 16 * kChannels, 128, false);
        barrier_wait(pipe.weights_full(), pipe.weight_ring.parity);
        wgmma_fence();
        HALO_UNROLL for (int step = 0; step < 2 * kTapRows; ++step) {
          HALO_UNROLL for (int block = 0; block < kBlocks; ++block) {
            const int shift = (8 * block + step / 2) * kBoxRowBytes + step % 2 * 32;
            wgmma<kChannels, kIsBFloat>(sum + block * (kChannels / 2), a + shift / 16,
                                        b + step * (kTapBytes / 32));
          }
        }
        wgmma_commit();
        wgmma_wait<1>();
        in_flight.release(p);
        in_flight = {0, pipe.weights_empty()};
        pipe.weight_ring.advance(p.weight_stages);
      }
      in_flight.pixels = pipe.pixels_empty();
      pipe.pixel_ring.advance(p.pixel_stages);
    }
    wgmma_wait<0>();
    in_flight.release(p);
    pin_registers(sum);
  }

  HALO_DEVICE static void compute(const Params& p, Pipeline& pipe, const ConvTile& tile,
                                  int group) {
    const ConvJob& job = p.jobs[tile.job];
    auto epilogue = [&] {
      const int thread = fresh_thread_index(), warp = thread / 32;
      return Epilogue{thread, tile.y + warp % 4 * 2, tile.x + warp / 4 * 8 + thread % 32 / 4,
                      tile.channel_tile * kChannels, tile.pixel_tile * 8 + warp};
    };
    auto accumulate = [&](auto holds, int list, Sum& sum) {
      if (list == kFrames - 1) {
        HALO_NO_UNROLL for (int f = 0; f < kFrames; ++f) epilogue().prefetch(p, job.residual[f]);
      }
      HALO_NO_UNROLL for (int s = job.list_begin[list]; s < job.list_begin[list + 1]; ++s) {
        with_taps<decltype(holds)::value>(p.segments[s], [&](auto taps) {
          using Shape = decltype(taps);
          add_taps<Shape::kRows, Shape::kIsBFloat>(p, pipe, p.segments[s], group, sum);
        });
      }
    };
    run_job<kFrames, Epilogue::kSize>(p, accumulate, [&](int frame, Sum& sum) {
      const bool crowded = (kFrames - frame) * Epilogue::kSize > 160;
      // An odd count of tiles leaves the last cluster one that only shares the loading.
      if (tile.pixel_tile < p.pixel_tiles) Epilogue::store(p, job, frame, crowded, epilogue, sum);
    });
  }

  HALO_DEVICE static void run(const Params& p) {
    extern __shared__ __align__(128) u8 shared[];
    Pipeline pipe{shared_address(shared)};
    if (threadIdx.x < kMaxStages) {
      barrier_init(pipe.barrier(0, threadIdx.x), 1);
      barrier_init(pipe.barrier(1, threadIdx.x), 8);
      barrier_init(pipe.barrier(2, threadIdx.x), 1);
      barrier_init(pipe.barrier(3, threadIdx.x), 8 * p.cluster);
      barrier_init_fence();
    }
    cluster_sync();

    const int group = __shfl_sync(kFullWarp, threadIdx.x / 128, 0);
    if (group == 2) {
      release_registers<24>();
      if (threadIdx.x != 256) return;
      for_each_tile(p, [&](const ConvTile& tile) {
        const ConvJob& job = p.jobs[tile.job];
        HALO_NO_UNROLL for (int s = job.list_begin[0]; s < job.list_begin[list_count(kFrames)]; ++s)
          load(p, pipe, tile, p.segments[s]);
      });
      // The other block arrives at our barriers until its last product, so we must outlive that.
      HALO_NO_UNROLL for (int i = 0; i < p.weight_stages; ++i) {
        barrier_wait(pipe.weights_empty(), pipe.weight_ring.parity ^ 1);
        pipe.weight_ring.advance(p.weight_stages);
      }
    } else {
      claim_registers<240>();
      // The second warpgroup starts late and stays late, so that each one's epilogue falls where
      // the other has the tensor cores.
      if (group == 1) {
        barrier_wait(pipe.weights_full(), 0);
        for (const i64 start = clock64(); clock64() - start < p.stagger_cycles;) {}
      }
      for_each_tile(p, [&](const ConvTile& tile) { compute(p, pipe, tile, group); });
    }
  }
};

}  // namespace halo
