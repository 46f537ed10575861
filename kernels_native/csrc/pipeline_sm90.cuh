// The warp-specialised pipeline of the sm_90 kernels.
//
// A block is consumer warpgroups, usually two, and a producer warpgroup. One thread of the producer
// fills rings of shared-memory stages by TMA, and the consumers empty them by wgmma. The two blocks
// of a cluster may share a ring's loading: each multicasts half of a stage to both, so the stage is
// free only once the consumers of both are done with it.
#pragma once
#include "ptx/sm90.cuh"

namespace halo {

constexpr int kWarpgroupThreads = 128;
constexpr int kConsumers = 2;  // the producer is the last warpgroup
constexpr int kPipelineThreads = (kConsumers + 1) * kWarpgroupThreads;

// Swizzle patterns repeat at this many bytes, so stages start on a multiple of it.
constexpr u32 kStageAlignment = 1024;

HALO_DEVICE u32 align_for_stages(u32 address) {
  return (address + (kStageAlignment - 1)) & ~(kStageAlignment - 1);
}

// One thread's position in a ring of stages. Each stage has two mbarriers: kFull completes when its
// bytes have landed, and kEmpty when every consumer warp has released it.
struct Ring {
  enum Barrier : u32 { kFull = 0, kEmpty = 8 };  // offsets in a stage's pair
  static constexpr u32 kBarrierBytes = 16;

  u32 barriers;  // in shared memory
  u32 index = 0;
  u32 parity = 0;  // of the barriers' phase on this lap

  HALO_DEVICE u32 barrier(u32 stage, Barrier which) const {
    return barriers + kBarrierBytes * stage + which;
  }
  HALO_DEVICE u32 full() const { return barrier(index, kFull); }
  HALO_DEVICE u32 empty() const { return barrier(index, kEmpty); }

  // `blocks`: how many blocks' consumers release a stage.
  template <int kWarpgroups = kConsumers>
  HALO_DEVICE void init(u32 stage, int blocks) const {
    barrier_init(barrier(stage, kFull), 1);
    barrier_init(barrier(stage, kEmpty), kWarpgroups * (kWarpgroupThreads / 32) * blocks);
  }

  HALO_DEVICE void advance(u32 stages) {
    if (++index == stages) index = 0, parity ^= 1;
  }

  HALO_DEVICE void wait_until_full() const { barrier_wait(full(), parity); }

  // For the last lap's consumers. On the first lap there were none, and this passes at once.
  HALO_DEVICE void wait_until_empty() const { barrier_wait(empty(), parity ^ 1); }

  // The producer takes the stage, for copies of `bytes` in all that signal full().
  HALO_DEVICE void acquire(u32 bytes) const {
    wait_until_empty();
    barrier_expect(full(), bytes);
  }

  // The other block arrives at our barriers until its last product, so the producer must keep this
  // block alive until then.
  HALO_DEVICE void drain(int stages) {
    HALO_NO_UNROLL for (int i = 0; i < stages; ++i) {
      wait_until_empty();
      advance(stages);
    }
  }
};

// Calls init(stage) for each stage, a thread each. No block of the cluster goes on before all have.
template <class Init>
HALO_DEVICE void set_up_barriers(u32 stages, Init init) {
  if (threadIdx.x < stages) {
    init(threadIdx.x);
    barrier_init_fence();
  }
  cluster_sync();
}

// The shuffle tells the compiler that the value is the same across a warp.
HALO_DEVICE int warpgroup_index() {
  return __shfl_sync(kFullWarp, threadIdx.x / kWarpgroupThreads, 0);
}

// Runs produce() in one thread, and consume(warpgroup) in the consumers, which get the registers
// that the producer's warpgroup gives up.
template <int kProducerRegisters, int kWarpgroups = kConsumers, class Produce, class Consume>
HALO_DEVICE void split_roles(Produce produce, Consume consume) {
  constexpr int kAtLaunch = 65536 / ((kWarpgroups + 1) * kWarpgroupThreads) / 8 * 8;
  const int warpgroup = warpgroup_index();
  if (warpgroup == kWarpgroups) {
    release_registers<kProducerRegisters>();
    if (threadIdx.x == kWarpgroups * kWarpgroupThreads) produce();
  } else {
    claim_registers<kAtLaunch + (kAtLaunch - kProducerRegisters) / kWarpgroups>();
    consume(warpgroup);
  }
}

// A block's place in a grid of clusters of one or two blocks, without a division.
struct Cluster {
  int log2_size;

  HALO_DEVICE explicit Cluster(int size) : log2_size(size / 2) {}
  HALO_DEVICE u32 index() const { return blockIdx.x >> log2_size; }
  HALO_DEVICE u32 count() const { return gridDim.x >> log2_size; }
  HALO_DEVICE u32 rank() const { return blockIdx.x & log2_size; }
  // The clusters that it takes to give each of `tiles` a block.
  HALO_DEVICE int covering(int tiles) const { return (tiles + log2_size) >> log2_size; }
};

}  // namespace halo
