// Takes a clip out of a network, as the mirror of ingest.cuh (col2im). The last convolution has a
// handful of outputs, so it leaves one channel for each frame tap, column tap and colour. This adds
// them up across neighbours and frames, maps the value range, and changes layout and dtype.
#pragma once
#include "elements.cuh"
#include "frame_io/layout.cuh"

namespace halo {

struct EmitParams {
  FrameLayout in_layout;
  StridedLayout out_layout;
  u64 bias;        // fp32 [channels], or zero
  u64 not_finite;  // an int, set to 1 when a value is infinite or NaN
  i32 height, width;
  i32 frame_taps, column_taps;  // input channels are ordered (frame tap, column tap, channel)
  float scale, offset, low, high;
  u64 inputs[16][3];  // zero for a frame of zeros
  u64 outputs[16];
};

// A thread makes one value.
struct Emit {
  using Params = EmitParams;
  static constexpr int kThreads = 256, kMinBlocks = 4;

  HALO_DEVICE static void run(const Params& p) {
    const u32 channels = p.out_layout.channels, index = blockIdx.x * kThreads + threadIdx.x;
    const int x = index / channels, channel = index % channels, y = blockIdx.y;
    if (x >= p.width) return;

    float value = p.bias ? reinterpret_cast<const float*>(p.bias)[channel] : 0;
    float terms[9] = {};
    HALO_UNROLL for (int tap = 0; tap < 9; ++tap) {
      const int dt = tap / 3, dx = tap % 3, from = x + dx - p.column_taps / 2;
      const u64 frame = p.inputs[blockIdx.z][dt];
      if (frame && dx < p.column_taps && u32(from) < u32(p.width))
        terms[tap] =
            load_element(frame + p.in_layout.offset(y, from),
                         (dt * p.column_taps + dx) * channels + channel, p.in_layout.dtype);
    }
    HALO_UNROLL for (int tap = 0; tap < 9; ++tap) value += terms[tap];

    if (value - value != 0) *reinterpret_cast<i32*>(p.not_finite) = 1;
    value = fmaf(value, p.scale, p.offset);
    value = value < p.low ? p.low : value > p.high ? p.high : value;  // keeps NaN, as torch does

    const i64 to = p.out_layout.index(y, x, channel);
    if (p.out_layout.dtype == kFloat)
      reinterpret_cast<float*>(p.outputs[blockIdx.z])[to] = value;
    else
      reinterpret_cast<u16*>(p.outputs[blockIdx.z])[to] =
          p.out_layout.dtype == kBFloat ? pack_pair<true>(value, 0) : pack_pair<false>(value, 0);
  }
};

}  // namespace halo
