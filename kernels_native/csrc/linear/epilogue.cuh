// The end of a tile of the quantized GEMM, for both back ends: scales, bias, gate, residual.
#pragma once
#include "elements.cuh"
#include "linear/params.cuh"

namespace halo {

// The multipliers and addends of two neighbouring columns.
struct alignas(16) ColumnPair {
  float scale[2], shift[2];
};

HALO_DEVICE ColumnPair load_column_pair(const LinearParams& p, int first) {
  ColumnPair pair;
  HALO_UNROLL for (int i = 0; i < 2; ++i) {
    const int column = min(first + i, p.columns - 1);
    const float gate = p.gate ? load_element(p.gate, column, p.gate_dtype) : 1.f;
    pair.scale[i] = gate * __ldg(p.weight_scales + column * p.weight_scale_step);
    pair.shift[i] = p.bias ? gate * load_element(p.bias, column, p.bias_dtype) : 0.f;
  }
  return pair;
}

// Volatile, or the compiler keeps the whole table in registers for a thread's second row.
HALO_DEVICE ColumnPair read_column_pair(const ColumnPair* in_shared) {
  ColumnPair pair;
  load_shared_volatile(in_shared, pair.scale[0], pair.scale[1], pair.shift[0], pair.shift[1]);
  return pair;
}

HALO_DEVICE float load_row_scale(const LinearParams& p, int row) {
  return __ldg(p.row_scales + min(row, p.rows - 1));
}

// Between a pair from each of four octets, as the tensor cores leave them, and one whole octet.
HALO_DEVICE void transpose_in_quad(Vector& v) {
  HALO_UNROLL for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = threadIdx.x & bit;
    HALO_UNROLL for (int i = 0; i < 2; ++i) {
      u32 &low = v.pair[i * (3 - bit)], &high = v.pair[i * (3 - bit) + bit];
      const u32 received = __shfl_xor_sync(kFullWarp, upper ? low : high, bit);
      low = upper ? received : low;
      high = upper ? high : received;
    }
  }
}

// Stores a warp's 16 rows of kColumns sums. `row` is this thread's first, and its second is 8 on;
// `table` starts at `column`.
template <int kDType, int kColumns, class Sum>
HALO_DEVICE void store_sums(const LinearParams& p, const Sum (&sum)[kColumns / 2],
                            const ColumnPair* table, const float (&row_scales)[2], int row,
                            int column) {
  const int quad_lane = threadIdx.x % 4;
  HALO_UNROLL for (int r = 0; r < 2; ++r, row += 8) {
    const int room = row < p.rows ? p.columns - column : 0;
    auto scaled = [&](int octet, float& low, float& high) {
      const ColumnPair pair = read_column_pair(table + quad_lane + 4 * octet);
      low = fmaf(float(sum[4 * octet + 2 * r]) * row_scales[r], pair.scale[0], pair.shift[0]);
      high = fmaf(float(sum[4 * octet + 2 * r + 1]) * row_scales[r], pair.scale[1], pair.shift[1]);
    };
    const u64 out = p.out + row * p.out_stride, residual = p.residual + row * p.residual_stride;

    if constexpr (kDType == kFloat) {
      HALO_UNROLL for (int octet = 0; octet < kColumns / 8; ++octet) {
        if (8 * octet >= room) break;
        const int pair = (column + 8 * octet) / 2 + quad_lane;
        float2 value;
        scaled(octet, value.x, value.y);
        if (p.residual) {
          const float2 added = reinterpret_cast<const float2*>(residual)[pair];
          value.x += added.x, value.y += added.y;
        }
        reinterpret_cast<float2*>(out)[pair] = value;
      }
    } else {
      constexpr bool kIsBFloat = kDType == kBFloat;
      const i64 first = 2 * i64(column + 8 * quad_lane);
      auto store = [&](int i, Vector& packed) {
        transpose_in_quad(packed);
        store_vector(out + first + 64 * i, packed, 32 * i + 8 * quad_lane < room);
      };
      if (p.residual) {
        // All of a row's loads go out before its first store, which they could not overtake.
        Vector added[kColumns / 32];
        HALO_UNROLL for (int i = 0; i < kColumns / 32; ++i)
          added[i] = load_vector(residual + first + 64 * i, 32 * i + 8 * quad_lane < room);
        HALO_UNROLL for (int i = 0; i < kColumns / 32; ++i) {
          transpose_in_quad(added[i]);
          HALO_UNROLL for (int j = 0; j < 4; ++j) {
            float low, high, low_added, high_added;
            scaled(4 * i + j, low, high);
            unpack_pair<kIsBFloat>(added[i].pair[j], low_added, high_added);
            added[i].pair[j] = pack_pair<kIsBFloat>(low + low_added, high + high_added);
          }
          store(i, added[i]);
        }
      } else {
        HALO_UNROLL for (int i = 0; i < kColumns / 32; ++i) {
          Vector packed;
          HALO_UNROLL for (int j = 0; j < 4; ++j) {
            float low, high;
            scaled(4 * i + j, low, high);
            packed.pair[j] = pack_pair<kIsBFloat>(low, high);
          }
          store(i, packed);
        }
      }
    }
  }
}

}  // namespace halo
