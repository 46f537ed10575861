// The thin ends of a network, where a frame has a handful of channels and bandwidth is the limit.
//
// Ingest lays a pixel's neighbours side by side as channels, so that the first convolution has
// depth to work on. Emit is its mirror: the last convolution leaves one channel for each tap
// column and colour, and Emit adds them up across neighbours and frames. Both also map the value
// range and change layout and dtype, which would otherwise be passes on the host.
#pragma once
#include "common.cuh"

namespace halo {

// A frame in the host's form: any strides, in elements, and any of the three dtypes.
struct HostLayout {
  i64 row_stride, pixel_stride, channel_stride;
  i32 channels, dtype;

  HALO_DEVICE i64 index(int y, int x, int channel) const {
    return y * row_stride + x * pixel_stride + channel * channel_stride;
  }
};

struct IngestParams {
  HostLayout in_layout;
  FrameLayout out_layout;
  i32 height, width, out_channels;
  i32 in_height, top;  // output row 0 lies on input row `top`
  i32 taps;  // 1, or 3 for channels ordered (tap row, tap column, channel) with a zero border
  float scale, offset;
  u64 in[16];
  u64 out[16];
};
static_assert(sizeof(IngestParams) == 336, "_ends_launch.py packs this layout");

// A thread makes the same vector of a pixel in kRows rows.
struct Ingest {
  using Params = IngestParams;
  static constexpr int kThreads = 256, kMinBlocks = 2, kRows = 8;

  HALO_DEVICE static void run(const Params& p) {
    const u32 lanes = p.out_channels / 8, index = blockIdx.x * kThreads + threadIdx.x;
    const int x = index / lanes, first = 8 * (index % lanes), start = blockIdx.y * kRows;
    if (x >= p.width) return;

    i64 sources[8];
    int rows[8];  // -2 marks a channel that is zero in every row
    int tap = first / p.in_layout.channels, channel = first % p.in_layout.channels;
    HALO_UNROLL for (int i = 0; i < 8; ++i) {
      const int dy = p.taps == 3 ? tap / 3 - 1 : 0, dx = p.taps == 3 ? tap % 3 - 1 : 0;
      sources[i] = p.in_layout.index(p.top + dy, x + dx, channel);
      rows[i] = tap < p.taps * p.taps && u32(x + dx) < u32(p.width) ? dy : -2;
      if (++channel == p.in_layout.channels) channel = 0, ++tap;
    }
    _Pragma("unroll 2") for (int y = start; y < min(start + kRows, p.height); ++y) {
      float values[8];
      HALO_UNROLL for (int i = 0; i < 8; ++i) {
        const bool real = rows[i] != -2 && u32(p.top + y + rows[i]) < u32(p.in_height);
        const i64 from = real ? sources[i] + y * p.in_layout.row_stride : 0;
        const float value = load_element(p.in[blockIdx.z], from, p.in_layout.dtype);
        values[i] = real ? fmaf(value, p.scale, p.offset) : 0;
      }
      store_vector(p.out[blockIdx.z] + p.out_layout.offset(y, x) + 2 * first,
                   pack(values, p.out_layout.dtype), true);
    }
  }
};

struct EmitParams {
  FrameLayout in_layout;
  HostLayout out_layout;
  u64 bias;        // fp32 [channels], or zero
  u64 not_finite;  // an int, set to 1 when a value is infinite or NaN
  i32 height, width;
  i32 frame_taps, column_taps;  // input channels are ordered (frame tap, column tap, channel)
  float scale, offset, low, high;
  u64 in[16][3];  // zero for a frame of zeros
  u64 out[16];
};
static_assert(sizeof(EmitParams) == 608, "_ends_launch.py packs this layout");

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
      const u64 frame = p.in[blockIdx.z][dt];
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
      reinterpret_cast<float*>(p.out[blockIdx.z])[to] = value;
    else
      reinterpret_cast<u16*>(p.out[blockIdx.z])[to] =
          p.out_layout.dtype == kBFloat ? pack_pair<true>(value, 0) : pack_pair<false>(value, 0);
  }
};

}  // namespace halo
