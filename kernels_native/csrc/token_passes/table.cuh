// A per-channel parameter, such as a gain, read in whichever dtype it is stored.
#pragma once
#include "elements.cuh"

namespace halo {

struct alignas(8) Quad {
  u32 pair[2];
};

// Two runs of four 16-bit values, which start at these places of a row; zeros when not `valid`.
HALO_DEVICE Vector load_quads(u64 row, const int (&places)[2], bool valid) {
  Vector both{};
  HALO_UNROLL for (int i = 0; i < 2; ++i) {
    const Quad quad = valid ? *reinterpret_cast<const Quad*>(row + 2 * u32(places[i])) : Quad{};
    both.pair[2 * i] = quad.pair[0], both.pair[2 * i + 1] = quad.pair[1];
  }
  return both;
}

HALO_DEVICE void store_quads(u64 row, const int (&places)[2], const Vector& both) {
  HALO_UNROLL for (int i = 0; i < 2; ++i)
    *reinterpret_cast<Quad*>(row + 2 * u32(places[i])) = {both.pair[2 * i], both.pair[2 * i + 1]};
}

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

  // As `apply`, for two runs of four values that start at these places.
  template <class Use>
  HALO_DEVICE void apply_quads(u32 row, const int (&places)[2], float (&values)[8], Use use) const {
    if (!base) return;
    const u64 start = base + row * u32(row_stride);
    float parameters[8];
    if (dtype == kFloat) {
      HALO_UNROLL for (int i = 0; i < 2; ++i) {
        const Vector bits = load_vector(start + 4 * u32(places[i]), true);
        HALO_UNROLL for (int j = 0; j < 4; ++j) parameters[4 * i + j] = __uint_as_float(bits.pair[j]);
      }
    } else {
      unpack(load_quads(start, places, true), dtype, parameters);
    }
    HALO_UNROLL for (int i = 0; i < 8; ++i) use(values[i], parameters[i]);
  }

  // Eight factors of a row from `channel` on; ones where there is no such parameter.
  HALO_DEVICE void load_factors(u32 row, int channel, int channels, float (&factors)[8]) const {
    HALO_UNROLL for (int i = 0; i < 8; ++i) factors[i] = 1;
    apply<1>(
        row, channel, channels - channel, [](int) { return 0; }, factors,
        [](float& factor, float parameter) { factor = parameter; });
  }
};

// What a branch is multiplied by before it is added to the hidden states: AdaLN's gate.
struct ResidualGate {
  ChannelTable table;
  i32 first_token, group_tokens;

  HALO_DEVICE u32 row(u32 token) const {
    return table.row_stride ? (first_token + token) / group_tokens : 0;
  }
};

}  // namespace halo
