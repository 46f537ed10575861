// The end of a tile of the GEMM, for both back ends: scales, bias, then SwiGLU or gate and residual.
#pragma once
#include "elements.cuh"
#include "linear/params.cuh"

namespace halo {

// The multipliers and addends of two neighbouring columns.
struct alignas(16) ColumnPair {
  float scale[2], shift[2];
};

template <bool kScaled>
HALO_DEVICE ColumnPair load_column_pair(const LinearParams& p, int first, bool of_up) {
  const float* scales = of_up ? p.up_scales : p.weight_scales;
  const u64 bias = of_up ? p.up_bias : p.bias;
  ColumnPair pair;
  HALO_UNROLL for (int i = 0; i < 2; ++i) {
    const int column = min(first + i, p.columns - 1);
    const float gate = p.gate ? load_element(p.gate, column, p.gate_dtype) : 1.f;
    pair.scale[i] = kScaled ? gate * __ldg(scales + column * p.weight_scale_step) : gate;
    pair.shift[i] = bias ? gate * load_element(bias, column, p.bias_dtype) : 0.f;
  }
  return pair;
}

// The `index`th pair of a tile's table, where each warp has kColumns sums a row.
template <bool kScaled, bool kIsSwiGlu, int kColumns>
HALO_DEVICE ColumnPair load_table_entry(const LinearParams& p, int left, u32 index) {
  if constexpr (!kIsSwiGlu) return load_column_pair<kScaled>(p, left + 2 * index, false);
  constexpr u32 kPairs = kColumns / 4;  // of each factor
  const int pair = index / (2 * kPairs) * kPairs + index % kPairs;
  return load_column_pair<kScaled>(p, left + 2 * pair, index / kPairs % 2);
}

// Volatile, or the compiler keeps the whole table in registers for a thread's second row.
HALO_DEVICE ColumnPair read_column_pair(const ColumnPair* in_shared) {
  ColumnPair pair;
  load_shared_volatile(in_shared, pair.scale[0], pair.scale[1], pair.shift[0], pair.shift[1]);
  return pair;
}

template <bool kScaled>
HALO_DEVICE float load_row_scale(const LinearParams& p, int row) {
  return kScaled ? __ldg(p.row_scales + min(row, p.rows - 1) * p.row_scale_step) : 1.f;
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

// As store_sums, for the kColumns / 2 results of SwiGLU, in 16 bits.
template <bool kIsBFloat, int kColumns, class Sum>
HALO_DEVICE void store_swiglu(const LinearParams& p, const Sum (&sum)[kColumns / 2],
                              const ColumnPair* table, const float (&row_scales)[2], int row,
                              int column) {
  constexpr int kOctets = kColumns / 16;
  const int quad_lane = threadIdx.x % 4;
  HALO_UNROLL for (int first = 0; first < kOctets; first += 4) {
    Vector packed[2];
    HALO_UNROLL for (int j = 0; j < 4; ++j) {
      const int octet = first + j;
      const ColumnPair gates = read_column_pair(table + quad_lane + 4 * octet);
      const ColumnPair ups = read_column_pair(table + quad_lane + 4 * (kOctets + octet));
      HALO_UNROLL for (int r = 0; r < 2; ++r) {
        auto result = [&](int i) {
          auto scaled = [&](int at, const ColumnPair& pair) {
            return fmaf(float(sum[4 * at + 2 * r + i]) * row_scales[r], pair.scale[i], pair.shift[i]);
          };
          // The tensor cores wait for this, and tanh is one special function where exp needs two.
          const float halved = 0.5f * scaled(octet, gates);
          return fmaf(halved, tanh_approx(halved), halved) * scaled(kOctets + octet, ups);
        };
        packed[r].pair[j] = pack_pair<kIsBFloat>(result(0), result(1));
      }
    }
    const int own = column + 8 * (first + quad_lane);
    HALO_UNROLL for (int r = 0; r < 2; ++r) {
      transpose_in_quad(packed[r]);
      store_vector(p.out + (row + 8 * r) * p.out_stride + 2 * i64(own), packed[r],
                   row + 8 * r < p.rows && own < p.columns);
    }
  }
}

// Calls visit(dtype) with the output's, which 16-bit operands share.
template <OperandType kOperands, class Visit>
HALO_DEVICE void with_out_dtype(const LinearParams& p, Visit visit) {
  if constexpr (kOperands == kHalfOperands) visit(Constant<kHalf>{});
  else if constexpr (kOperands == kBFloatOperands) visit(Constant<kBFloat>{});
  else with_dtype(p.out_dtype, visit);
}

template <int kDType, bool kIsSwiGlu, int kColumns, class Sum>
HALO_DEVICE void store_results(const LinearParams& p, const Sum (&sum)[kColumns / 2],
                               const ColumnPair* table, const float (&row_scales)[2], int row,
                               int column) {
  if constexpr (!kIsSwiGlu)
    store_sums<kDType, kColumns>(p, sum, table, row_scales, row, column);
  else if constexpr (kDType != kFloat)
    store_swiglu<kDType == kBFloat, kColumns>(p, sum, table, row_scales, row, column);
}

}  // namespace halo
