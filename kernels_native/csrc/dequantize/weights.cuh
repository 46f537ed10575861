// Decodes a packed weight into a GEMM's operand: 16 bits, or int8 for the formats that lie on an
// int8 grid. Memory bounds it, so one kernel serves every format.
#pragma once
#include "dequantize/gguf.cuh"

namespace halo {

enum WeightFormat : i32 {
  kQ4_0, kQ4_1, kQ5_0, kQ5_1, kQ8_0, kQ2_K, kQ3_K, kQ4_K, kQ5_K, kQ6_K, kIQ4_NL, kIQ4_XS,
  kMXFP8, kNVFP4, kW4A4, kW4A8, kW6A8
};

struct DequantizeWeightParams {
  const u8* data;
  const u8* scales;
  const float* tensor_scale;
  const float* codebook;  // null for evenly spaced levels
  u64 out;
  i64 data_stride, scales_stride, out_stride;  // bytes between rows
  i32 rows, columns, format, dtype;
  i32 group, has_float_scales;  // of W4A8 and W6A8, whose scales are otherwise in e4m3
};

// A thread takes the same eight columns of kRows rows.
struct DequantizeWeight {
  using Params = DequantizeWeightParams;
  static constexpr int kThreads = 256, kMinBlocks = 3, kRows = 4;

  struct Place {
    u32 row, column;
    const u8* data;  // the row's
  };

  // decode(place, values) fills eight values. All rows are read before any is written.
  template <bool kIsInt8, class Decode>
  HALO_DEVICE static void transform(const Params& p, Decode decode) {
    const u32 index = blockIdx.x * kThreads + threadIdx.x, vectors = p.columns / 8;
    const u32 first = index / vectors * kRows, column = index % vectors * 8;
    float values[kRows][8];
    HALO_UNROLL for (u32 n = 0; n < kRows; ++n) {
      const u32 row = min(first + n, u32(p.rows - 1));
      decode(Place{row, column, p.data + row * p.data_stride}, values[n]);
    }
    HALO_UNROLL for (u32 n = 0; n < kRows; ++n) {
      const u64 to = p.out + (first + n) * p.out_stride;
      if constexpr (!kIsInt8)
        store_vector(to + 2 * column, pack(values[n], p.dtype), first + n < p.rows);
      else if (first + n < p.rows)
        *reinterpret_cast<u64*>(to + column) = rounded_bytes(values[n]);
    }
  }

  // Adding 1.5 * 2^23 rounds to the nearest even integer, and leaves that in the low bits.
  HALO_DEVICE static u64 rounded_bytes(const float (&values)[8]) {
    u64 bytes = 0;
    HALO_UNROLL for (int i = 0; i < 8; ++i) {
      const float clamped = fminf(fmaxf(values[i], -127), 127);
      bytes |= u64(__float_as_uint(clamped + 0x1.8p23f) % 256) << 8 * i;
    }
    return bytes;
  }

  template <class Format>
  HALO_DEVICE static void from_gguf(const Params& p) {
    transform<false>(p, [](const Place& at, float (&values)[8]) {
      const u8* block = at.data + at.column / Format::kElements * Format::kBytes;
      Format::decode(block, at.column % Format::kElements, values);
    });
  }

  // cuBLAS keeps block scales in tiles of 128 rows by 4, in which rows 32 apart are neighbours.
  HALO_DEVICE static u32 tiled_scale(const Params& p, u32 row, u32 block) {
    const u32 in_tile = row % 32 * 16 + row / 32 % 4 * 4 + block % 4;
    return __ldg(p.scales + row / 128 * 128 * p.scales_stride + block / 4 * 512 + in_tile);
  }

  HALO_DEVICE static void from_mxfp8(const Params& p) {
    transform<false>(p, [&](const Place& at, float (&values)[8]) {
      u32 codes[8] = {};
      Field<8, 1>{at.data}.read<8>(at.column, codes);
      // e8m0 is a bare exponent, with no zero and one NaN.
      const u32 exponent = tiled_scale(p, at.row, at.column / 32);
      const float scale = __uint_as_float(exponent << 23 | (exponent % 255 ? 0 : 1 << 22));
      HALO_UNROLL for (int i = 0; i < 8; ++i) values[i] = e4m3_value(codes[i]) * scale;
    });
  }

  // comfy-kitchen puts a byte's first element in its high nibble.
  HALO_DEVICE static void from_nvfp4(const Params& p) {
    transform<false>(p, [&](const Place& at, float (&values)[8]) {
      u32 codes[8] = {};
      Field<4, 1>{at.data}.read<4>(at.column, codes);
      const float scale = __ldg(p.tensor_scale) * e4m3_value(tiled_scale(p, at.row, at.column / 16));
      HALO_UNROLL for (int i = 0; i < 8; ++i) values[i] = small_float<2, 1>(codes[i ^ 1]) * scale;
    });
  }

  HALO_DEVICE static void from_w4a4(const Params& p) {
    transform<true>(p, [](const Place& at, float (&values)[8]) {
      u32 codes[8] = {};
      Field<4, 1>{at.data}.read<4>(at.column, codes);
      HALO_UNROLL for (int i = 0; i < 8; ++i) values[i] = level(codes[i] ^ 8, 8);
    });
  }

  // A row has all its nibbles, and then any higher bits.
  template <int kBits>
  HALO_DEVICE static void from_groups(const Params& p) {
    transform<true>(p, [&](const Place& at, float (&values)[8]) {
      u32 codes[8] = {};
      Field<4, 1>{at.data}.read<4>(at.column, codes);
      if constexpr (kBits == 6) Field<2, 1>{at.data + p.columns / 2}.read<2>(at.column, codes, 4);
      const u8* scales = p.scales + at.row * p.scales_stride;
      const u32 group = at.column / p.group;
      const float scale = p.has_float_scales ? __ldg(reinterpret_cast<const float*>(scales) + group)
                                             : e4m3_value(__ldg(scales + group));
      HALO_UNROLL for (int i = 0; i < 8; ++i) {
        const bool looks_up = kBits == 4 && p.codebook;
        values[i] = scale * (looks_up ? __ldg(p.codebook + codes[i]) : level(codes[i], 1 << (kBits - 1)));
      }
    });
  }

  HALO_DEVICE static void run(const Params& p) {
    switch (p.format) {
      case kQ4_0: return from_gguf<gguf::Small<4, false>>(p);
      case kQ4_1: return from_gguf<gguf::Small<4, true>>(p);
      case kQ5_0: return from_gguf<gguf::Small<5, false>>(p);
      case kQ5_1: return from_gguf<gguf::Small<5, true>>(p);
      case kQ8_0: return from_gguf<gguf::Q8>(p);
      case kQ2_K: return from_gguf<gguf::Q2K>(p);
      case kQ3_K: return from_gguf<gguf::Q3K>(p);
      case kQ4_K: return from_gguf<gguf::Q45K<4>>(p);
      case kQ5_K: return from_gguf<gguf::Q45K<5>>(p);
      case kQ6_K: return from_gguf<gguf::Q6K>(p);
      case kIQ4_NL: return from_gguf<gguf::Iq4Nl>(p);
      case kIQ4_XS: return from_gguf<gguf::Iq4Xs>(p);
      case kMXFP8: return from_mxfp8(p);
      case kNVFP4: return from_nvfp4(p);
      case kW4A4: return from_w4a4(p);
      case kW4A8: return from_groups<4>(p);
      case kW6A8: return from_groups<6>(p);
    }
  }
};

}  // namespace halo
