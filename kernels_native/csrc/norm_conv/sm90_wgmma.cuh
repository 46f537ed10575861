// A Winograd convolution that makes its own input, for sm_90. The norm is bound by memory and the
// convolution by the tensor cores, so a fourth warpgroup runs the one (ahead.cuh) under the other.
// Its registers are those that the consumers save by parking a set of sums.
//
// The norm's warps, of all blocks, take units in order from one count, and never wait. A producer
// waits until the rows under its tile are finished. So no block needs another to be resident.
#pragma once
#include "conv/sm90_wgmma.cuh"
#include "norm_conv/ahead.cuh"

namespace halo {

struct NormConvParams {
  ConvParams conv;
  AheadParams norm;
};

template <int kChannels, int kRows>
struct NormConvWgmma {
  using Params = NormConvParams;
  using Conv = ConvWgmma<kChannels, kRows, 4, true>;
  static constexpr int kThreads = kPipelineThreads + kAheadThreads, kMinBlocks = 1;
  static constexpr int kProducerRegisters = 24, kNormRegisters = 120, kConsumerRegisters = 184;
  static_assert(kProducerRegisters + kNormRegisters + kConsumers * kConsumerRegisters == 512);

  HALO_DEVICE static u64 finished_units(const AheadParams& p, u32 group) {
    return p.progress + sizeof(u32) * (1 + group);
  }

  HALO_DEVICE static void normalise(const AheadParams& p) {
    __shared__ AheadAffine affine;
    affine.fill(p);
    warpgroup_sync(0);
    const u32 units = p.groups * kGroupUnits;
    auto leads = [] { return fresh_thread_index() % 32 == 0; };
    // Group 0 is never made here, so it stands for none.
    auto report = [&](u32 group) {
      __syncwarp();
      if (group && leads()) count_after_stores(finished_units(p, group));
    };
    u32 before = 0, unit = __shfl_sync(kFullWarp, take_number(p.progress, leads()), 0);
    HALO_NO_UNROLL while (unit < units) {
      // The next number, the loads and the last unit's stores are all waited for at once.
      const u32 taken = take_number(p.progress, leads());
      AheadUnit held(p, unit);
      report(before);
      unit = __shfl_sync(kFullWarp, taken, 0);
      const u32 line = unit * kUnitBytes + fresh_thread_index() % 32 * 128;
      if (line < min(p.frame_bytes, (unit + 1) * kUnitBytes)) {
        HALO_UNROLL for (int f = 0; f < kAheadFrames; ++f) prefetch_l2(p.inputs[f] + line);
      }
      held.finish(p, affine);
      before = opaque(held.offset) / (kGroupUnits * kUnitBytes);
    }
    report(before);
  }

  HALO_DEVICE static void produce(const Params& p, typename Conv::Pipeline& pipe) {
    u32 ready = p.norm.lead_groups;
    Conv::produce(p.conv, pipe, [&](const ConvTile& tile) {
      const int rows = tile.y + kRows + 2 + p.conv.segments[0].y;
      const u32 bytes = min(rows, p.conv.sources[0].height) * p.norm.row_bytes;
      HALO_NO_UNROLL while (ready * (kGroupUnits * kUnitBytes) < bytes)
        ready += load_count(finished_units(p.norm, ready)) == kGroupUnits;
      global_stores_fence();
    });
  }

  HALO_DEVICE static void run(const Params& p) {
    typename Conv::Pipeline pipe = Conv::set_up(p.conv);
    const int warpgroup = warpgroup_index();
    if (warpgroup == kConsumers) {
      release_registers<kProducerRegisters>();
      if (threadIdx.x == kConsumers * kWarpgroupThreads) produce(p, pipe);
    } else if (warpgroup > kConsumers) {
      release_registers<kNormRegisters>();
      normalise(p.norm);
    } else {
      claim_registers<kConsumerRegisters>();
      Conv::consume(p.conv, pipe, warpgroup);
    }
  }
};

}  // namespace halo
