// A per-channel parameter, such as a gain, read in whichever dtype it is stored.
#pragma once
#include "elements.cuh"

namespace halo {

struct ChannelTable {
  u64 base;        // on 16 bytes, or null where there is no such parameter
  i32 row_stride;  // in bytes; 0 for one row
  i32 dtype;

  // Calls use(value, parameter) for each of kVectors runs of eight values. Run i starts at channel
  // first + offset(i), and its parameters are zero from an offset of `left` on.
  template <int kVectors, class Offset, class Use>
  HALO_DEVICE void read(u32 row, u32 first, int left, Offset offset, float* values, Use use) const {
    const u64 start = base + u64(row) * row_stride;
    if (dtype == kFloat) {
      HALO_UNROLL for (int i = 0; i < 2 * kVectors; ++i) {
        const u64 from = start + 4 * first + 4 * offset(i / 2) + i % 2 * 16;
        const Vector bits = load_vector(from, offset(i / 2) < left);
        HALO_UNROLL for (int j = 0; j < 4; ++j)
          use(values[4 * i + j], __uint_as_float(bits.pair[j]));
      }
    } else {
      Vector packed[kVectors];
      HALO_UNROLL for (int i = 0; i < kVectors; ++i)
        packed[i] = load_vector(start + 2 * first + 2 * offset(i), offset(i) < left);
      HALO_UNROLL for (int i = 0; i < kVectors; ++i) {
        float parameters[8];
        unpack(packed[i], dtype, parameters);
        HALO_UNROLL for (int j = 0; j < 8; ++j) use(values[8 * i + j], parameters[j]);
      }
    }
  }

  // As `read`, if there is such a parameter.
  template <int kVectors, class Offset, class Use>
  HALO_DEVICE void apply(u32 row, u32 first, int left, Offset offset, float* values,
                         Use use) const {
    if (base) read<kVectors>(row, first, left, offset, values, use);
  }

  // Eight factors from `channel` on; ones where there is no such parameter.
  HALO_DEVICE void load_factors(int channel, int channels, float (&factors)[8]) const {
    HALO_UNROLL for (int i = 0; i < 8; ++i) factors[i] = 1;
    apply<1>(
        0, channel, channels - channel, [](int) { return 0; }, factors,
        [](float& factor, float parameter) { factor = parameter; });
  }
};

}  // namespace halo
