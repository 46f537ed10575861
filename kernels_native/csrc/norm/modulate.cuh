// Scales and shifts normalised frames in place, by the pixels of coarser frames.
#pragma once
#include "elements.cuh"

namespace halo {

struct ModulateParams {
  FrameLayout layout, by_layout;
  i32 height, width, channels;
  i32 side;  // of the square that one coarse pixel covers
  i32 top;   // rows of the first coarse row that lie above the frames
  u64 frames[48];
  u64 by[48];  // a pixel's scales, then its shifts
};

struct Modulate {
  using Params = ModulateParams;
  static constexpr int kThreads = 256, kMinBlocks = 3, kRows = 4;

  HALO_DEVICE static void run(const Params& p) {
    const u32 index = blockIdx.x * kThreads + threadIdx.x, vectors = p.channels / 8;
    const u32 x = index / vectors, first = blockIdx.y * kRows;
    if (x >= p.width) return;
    const u64 frame = p.frames[blockIdx.z] + 16 * (index % vectors);
    const u64 by = p.by[blockIdx.z] + 16 * (index % vectors);

    Vector own[kRows], scales[kRows], shifts[kRows];
    HALO_UNROLL for (u32 n = 0; n < kRows; ++n) {
      const u32 y = first + n;
      const u64 coarse = by + p.by_layout.offset((y + p.top) / p.side, x / p.side);
      own[n] = load_vector(frame + p.layout.offset(y, x), y < p.height);
      scales[n] = load_vector(coarse, y < p.height);
      shifts[n] = load_vector(coarse + 2 * p.channels, y < p.height);
    }
    HALO_UNROLL for (u32 n = 0; n < kRows; ++n) {
      float values[8], scale[8], shift[8];
      unpack(own[n], p.layout.dtype, values);
      unpack(scales[n], p.by_layout.dtype, scale);
      unpack(shifts[n], p.by_layout.dtype, shift);
      HALO_UNROLL for (int i = 0; i < 8; ++i) values[i] = fmaf(values[i], scale[i], shift[i]);
      store_vector(frame + p.layout.offset(first + n, x), pack(values, p.layout.dtype),
                   first + n < p.height);
    }
  }
};

}  // namespace halo
