// RMS norm, SiLU and F(4,3)'s input transform, by warps that each work alone: the part of
// sm90_wgmma.cuh that runs ahead of its convolution.
//
// Frames are dense, and are taken as flat runs of units. A unit is the 768 values that a warp holds
// of each of the six frames, which are 8, 4 or 2 whole pixels. Units are finished in groups.
// A warp reads all it needs before it writes, so outputs may lie on top of inputs.
#pragma once
#include "ptx/math.cuh"

namespace halo {

constexpr int kAheadThreads = 128, kAheadFrames = 6, kMaxAheadChannels = 384;
constexpr int kUnitVectors = 3;  // of one frame, in each lane
constexpr int kUnitBytes = 32 * kUnitVectors * sizeof(Vector);
constexpr int kGroupUnits = 512;

struct AheadParams {
  u64 inputs[kAheadFrames];   // bf16
  u64 outputs[kAheadFrames];  // fp16; zero where a pass is not wanted
  u64 gain, shift;            // fp32 [channels], or zero
  u64 progress;               // u32: the next unit to take, then each group's finished units
  u32 frame_bytes, row_bytes;
  u32 lead_groups, groups;  // those that the first launch makes, and all
  i32 log2_lanes;           // of one pixel
  float inverse_channels, eps, floor;
  // The transform's entries for frames 0, 2 and 4 in row 0, frames 1 to 4 in rows 1 and 3, and
  // frames 1, 3 and 5 in row 5. Rows 2 and 4 are rows 1 and 3 with the odd frames negated.
  // A frame of zeros has entries of zero.
  float first[3], inner[2][4], last[3];
};

// Half of each channel's gain and shift, as silu_of_double wants them, in shared memory.
struct alignas(16) AheadAffine {
  float pairs[4][kMaxAheadChannels / 8][4];  // by a vector's pair of channels, then by vector

  HALO_DEVICE void fill(const AheadParams& p) {
    const u32 channels = 8 * kUnitVectors << p.log2_lanes;
    HALO_NO_UNROLL for (u32 c = threadIdx.x % kAheadThreads; c < channels; c += kAheadThreads) {
      float* to = &pairs[c / 2 % 4][c / 8][c % 2 * 2];
      to[0] = 0.5f * (p.gain ? reinterpret_cast<const float*>(p.gain)[c] : 1);
      to[1] = 0.5f * (p.shift ? reinterpret_cast<const float*>(p.shift)[c] : 0);
    }
  }
};

struct AheadUnit {
  Vector vectors[kUnitVectors][kAheadFrames];
  u32 offset;  // of the lane's first vector

  HALO_DEVICE static u32 pitch(const AheadParams& p) { return sizeof(Vector) << p.log2_lanes; }

  HALO_DEVICE AheadUnit(const AheadParams& p, u32 unit) {
    const u32 lane = fresh_thread_index() % 32, pixel = lane >> p.log2_lanes;
    offset = unit * kUnitBytes + lane * sizeof(Vector) + (kUnitVectors - 1) * pixel * pitch(p);
    const u32 from = offset < p.frame_bytes ? offset : 0;
    HALO_UNROLL for (int v = 0; v < kUnitVectors; ++v) {
      HALO_UNROLL for (int f = 0; f < kAheadFrames; ++f)
        vectors[v][f] = load_vector(p.inputs[f] + (from + v * pitch(p)), true);
    }
  }

  HALO_DEVICE void find_scales(const AheadParams& p, float (&scales)[kAheadFrames]) const {
    HALO_UNROLL for (int f = 0; f < kAheadFrames; ++f) scales[f] = 0;
    HALO_UNROLL for (int i = 0; i < 4 * kUnitVectors; ++i) {
      HALO_UNROLL for (int f = 0; f < kAheadFrames; ++f) {
        float low, high;
        unpack_pair<true>(vectors[i / 4][f].pair[i % 4], low, high);
        scales[f] = fmaf(low, low, fmaf(high, high, scales[f]));
      }
    }
    HALO_NO_UNROLL for (int bit = 1; bit < 1 << p.log2_lanes; bit *= 2) {
      HALO_UNROLL for (int f = 0; f < kAheadFrames; ++f)
        scales[f] += __shfl_xor_sync(kFullWarp, scales[f], bit);
    }
    HALO_UNROLL for (int f = 0; f < kAheadFrames; ++f) {
      const float square = fmaxf(fmaf(scales[f], p.inverse_channels, p.eps), p.floor * p.floor);
      scales[f] = rsqrtf(square);
    }
  }

  HALO_DEVICE static void transform(const AheadParams& p, float (&x)[kAheadFrames]) {
    x[0] = fmaf(p.first[0], x[0], fmaf(p.first[1], x[2], p.first[2] * x[4]));
    x[5] = fmaf(p.last[0], x[1], fmaf(p.last[1], x[3], p.last[2] * x[5]));
    float even[2], both[2];
    HALO_UNROLL for (int i = 0; i < 2; ++i) {
      even[i] = fmaf(p.inner[i][1], x[2], p.inner[i][3] * x[4]);
      both[i] = fmaf(p.inner[i][0], x[1], fmaf(p.inner[i][2], x[3], even[i]));
    }
    HALO_UNROLL for (int i = 0; i < 2; ++i)
      x[1 + 2 * i] = both[i], x[2 + 2 * i] = fmaf(2, even[i], -both[i]);
  }

  HALO_DEVICE void finish(const AheadParams& p, const AheadAffine& affine) {
    float scales[kAheadFrames];
    find_scales(p, scales);
    // Unrolled, this would spill. So the vectors move up in turn.
    HALO_NO_UNROLL for (u32 step = 0; step < kUnitVectors * pitch(p); step += pitch(p)) {
      const u32 vector = (step + (offset & (pitch(p) - 1))) / sizeof(Vector);
      HALO_UNROLL for (int pair = 0; pair < 4; ++pair) {
        float gain[2], shift[2];
        load_shared_volatile(&affine.pairs[pair][vector], gain[0], shift[0], gain[1],
                             shift[1]);
        float values[2][kAheadFrames];
        HALO_UNROLL for (int f = 0; f < kAheadFrames; ++f) {
          unpack_pair<true>(vectors[0][f].pair[pair], values[0][f], values[1][f]);
          HALO_UNROLL for (int i = 0; i < 2; ++i)
            values[i][f] = silu_of_double(fmaf(values[i][f] * scales[f], gain[i], shift[i]));
        }
        transform(p, values[0]), transform(p, values[1]);
        HALO_UNROLL for (int f = 0; f < kAheadFrames; ++f)
          vectors[0][f].pair[pair] = pack_pair<false>(values[0][f], values[1][f]);
      }
      HALO_UNROLL for (int f = 0; f < kAheadFrames; ++f)
        store_vector(p.outputs[f] + (offset + step), vectors[0][f],
                     p.outputs[f] && offset < p.frame_bytes);
      HALO_UNROLL for (int f = 0; f < kAheadFrames; ++f)
        vectors[0][f] = vectors[1][f], vectors[1][f] = vectors[2][f];
    }
  }
};

// The launch before the convolution's: the groups that its first tiles read, and a clean count.
struct NormLead {
  using Params = AheadParams;
  static constexpr int kThreads = kAheadThreads, kMinBlocks = 4;

  HALO_DEVICE static void run(const Params& p) {
    const u32 thread = blockIdx.x * kThreads + threadIdx.x;
    if (thread <= p.groups)
      reinterpret_cast<u32*>(p.progress)[thread] = thread ? 0 : p.lead_groups * kGroupUnits;
    __shared__ AheadAffine affine;
    AheadUnit unit(p, thread / 32);
    affine.fill(p);
    __syncthreads();
    unit.finish(p, affine);
  }
};

}  // namespace halo
