// Brings a clip into a network: maps the value range, and changes layout and dtype. With 3x3 taps
// it is also im2col: a pixel's neighbours go side by side as channels, so that a first convolution
// with a handful of input channels has depth to work on. Bandwidth is the limit.
#pragma once
#include "elements.cuh"
#include "frame_io/layout.cuh"

namespace halo {

struct IngestParams {
  StridedLayout in_layout;
  FrameLayout out_layout;
  i32 height, width, out_channels;
  i32 in_height, top;  // output row 0 lies on input row `top`
  i32 taps;  // 1, or 3 for channels ordered (tap row, tap column, channel) with a zero border
  float scale, offset;
  u64 inputs[16];
  u64 outputs[16];
};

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
        const float value = load_element(p.inputs[blockIdx.z], from, p.in_layout.dtype);
        values[i] = real ? fmaf(value, p.scale, p.offset) : 0;
      }
      store_vector(p.outputs[blockIdx.z] + p.out_layout.offset(y, x) + 2 * first,
                   pack(values, p.out_layout.dtype), true);
    }
  }
};

}  // namespace halo
