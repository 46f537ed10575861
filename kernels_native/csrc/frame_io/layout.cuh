// The layout of the frames that enter and leave a network.
#pragma once
#include "common.cuh"

namespace halo {

// A frame as the caller holds it: any strides, in elements, and any of the three dtypes.
struct StridedLayout {
  i64 row_stride, pixel_stride, channel_stride;
  i32 channels, dtype;

  HALO_DEVICE i64 index(int y, int x, int channel) const {
    return y * row_stride + x * pixel_stride + channel * channel_stride;
  }
};

}  // namespace halo
