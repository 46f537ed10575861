// The passes around the quantized GEMM: activations to codes, and ConvRot weights back.
//
// Four neighbouring threads hold 256 columns of a row in fp32. With a column written in base 4 as
// (run, thread, i / 4, i % 4), the rotation is one 4 x 4 butterfly on each digit, and only one of
// the four crosses threads.
#pragma once
#include "linear/activation.cuh"

namespace halo {

// The Hadamard matrix whose -1 entries lie on the anti-diagonal.
HALO_DEVICE void hadamard4(float& a, float& b, float& c, float& d) {
  const float sum = (a + b) + (c + d), first = a, second = b;
  a = fmaf(-2.f, d, sum);
  b = fmaf(-2.f, c, sum);
  c = fmaf(-2.f, second, sum);
  d = fmaf(-2.f, first, sum);
}

HALO_DEVICE u32 pack_int8(const float* v, float multiplier) {
  // Adding 1.5 * 2^23 rounds to the nearest integer, and leaves it in the low bits.
  auto bits = [&](int i) { return __float_as_uint(fmaf(v[i], multiplier, 12582912.f)); };
  return __byte_perm(__byte_perm(bits(0), bits(1), 0x40), __byte_perm(bits(2), bits(3), 0x40),
                     0x5410);
}

HALO_DEVICE u32 pack_fp8(const float* v, float multiplier) {
  return pack_e4m3(v[0] * multiplier, v[1] * multiplier, v[2] * multiplier, v[3] * multiplier);
}

HALO_DEVICE float int8_scale(float peak) {
  const float scale = peak * (1.f / 127);
  return scale < 1e-30f ? 1e-30f : scale;
}

// The power of two that brings `peak` to at least 8 and below 16, as fp16 sums need.
HALO_DEVICE float half_scale(float peak) {
  return fmaxf(__uint_as_float(__float_as_uint(peak) & 0x7f800000u) * 0.125f, 0x1p-100f);
}

HALO_DEVICE Vector pack_halves(const float* v, float multiplier) {
  Vector packed;
  HALO_UNROLL for (int i = 0; i < 4; ++i)
    packed.pair[i] = pack_pair<false>(v[2 * i] * multiplier, v[2 * i + 1] * multiplier);
  return packed;
}

struct RowPiece {
  static constexpr int kColumns = 64;
  float value[4][kColumns / 4];

  // The column of value[0][0] in a row's `index`th piece. Runs are 64 columns apart.
  HALO_DEVICE static int first_column(int index) { return index / 4 * 256 + index % 4 * 16; }

  HALO_DEVICE static float rotation_scale(int group) {
    return group == 256 ? 1.f / 16 : group == 64 ? 1.f / 8 : 1.f;
  }

  // Rotates groups of 64 or 256 columns, short of rotation_scale. The whole warp takes part.
  HALO_DEVICE void rotate(int group) {
    HALO_UNROLL for (int run = 0; run < 4; ++run) {
      float(&v)[16] = value[run];
      HALO_UNROLL for (int i = 0; i < 16; i += 4) hadamard4(v[i], v[i + 1], v[i + 2], v[i + 3]);
      HALO_UNROLL for (int i = 0; i < 4; ++i) hadamard4(v[i], v[i + 4], v[i + 8], v[i + 12]);
      HALO_UNROLL for (int i = 0; i < 16; ++i) {
        const float other = __shfl_xor_sync(kFullWarp, v[i], 1);
        v[i] = (v[i] + other) + __shfl_xor_sync(kFullWarp, v[i] - other, 2);
      }
    }
    if (group == 256) {
      HALO_UNROLL for (int i = 0; i < 16; ++i)
        hadamard4(value[0][i], value[1][i], value[2][i], value[3][i]);
    }
  }

  // The largest magnitude here and in `so_far`, which is NaN if any is.
  HALO_DEVICE float peak(float so_far) const {
    HALO_UNROLL for (int i = 0; i < kColumns; ++i)
      so_far = max_or_nan(so_far, fabsf(value[i / 16][i % 16]));
    return so_far;
  }

  // Rounds the values, times `multiplier`, into a row of codes.
  template <bool kIsFp8>
  HALO_DEVICE void store(u64 row, int first, int columns, float multiplier) const {
    const u64 out = row + first;
    HALO_UNROLL for (int run = 0; run < 4; ++run) {
      Vector packed;
      HALO_UNROLL for (int i = 0; i < 4; ++i) {
        if constexpr (kIsFp8) packed.pair[i] = pack_fp8(value[run] + 4 * i, multiplier);
        else packed.pair[i] = pack_int8(value[run] + 4 * i, multiplier);
      }
      store_vector(out + 64 * run, packed, first + 64 * run < columns);
    }
  }

  HALO_DEVICE void store_halves(u64 row, int first, int columns, float multiplier) const {
    HALO_UNROLL for (int i = 0; i < 8; ++i)
      store_vector(row + 2 * i64(first) + i / 2 * 128 + i % 2 * 16,
                   pack_halves(value[i / 2] + i % 2 * 8, multiplier), first + i / 2 * 64 < columns);
  }
};

struct QuantizeParams {
  GatedProduct of;
  u64 out;
  i64 out_stride;  // bytes between rows, which have room for columns rounded up to 16
  float* scales;
  const float* fp8_scale;  // null for 1
  i32 rows, columns, dtype, group;
  i32 rows_ahead;  // how far on the row is that this block asks L2 to fetch
  i32 to_halves;   // the codes are fp16, instead of int8
  i32 normalised;  // the product is divided by the root mean square of `a`
  float eps;
};

// A block a row: activation, rotation, the row's scale, rounding. A row that the block's registers
// hold is read once. kVectorised rows are 16-bit, and aligned multiples of 8 columns; only they
// may have a gate for each head.
template <bool kIsFp8, bool kVectorised>
struct LinearQuantize {
  using Params = QuantizeParams;
  static constexpr int kThreads = kVectorised ? 512 : 256, kMinBlocks = 1;

  // Calls use(value, element) for each of a piece's elements of a row; zero past its end.
  template <class Use>
  HALO_DEVICE static void read(const Params& p, u64 row, int first, RowPiece& piece, Use use) {
    if constexpr (kVectorised) {
      Vector vectors[8];
      HALO_UNROLL for (int i = 0; i < 8; ++i) {
        const int offset = i / 2 * 64 + i % 2 * 8;
        vectors[i] = load_vector(row + 2 * i64(first) + 2 * offset, first + offset < p.columns);
      }
      HALO_UNROLL for (int i = 0; i < 8; ++i) {
        float elements[8];
        unpack(vectors[i], p.dtype, elements);
        HALO_UNROLL for (int j = 0; j < 8; ++j) use(piece.value[i / 2][i % 2 * 8 + j], elements[j]);
      }
    } else {
      HALO_UNROLL for (int i = 0; i < 64; ++i) {
        const int column = first + i / 16 * 64 + i % 16;
        use(piece.value[i / 16][i % 16],
            column < p.columns ? load_element(row, column, p.dtype) : 0);
      }
    }
  }

  // Fills a piece, short of the product's, the norm's and the rotation's scales. Returns the sum of
  // squares that the norm needs.
  HALO_DEVICE static float produce(const Params& p, int first, RowPiece& piece) {
    const GatedProduct& of = p.of;
    float squares = 0;
    const bool by_head = kVectorised && of.head_dim;
    const u64 b = of.b + blockIdx.x * of.b_stride;
    read(p, by_head ? b : of.a + blockIdx.x * of.a_stride, first, piece,
         [](float& value, float x) { value = x; });
    HALO_UNROLL for (int run = 0; run < 4; ++run) {
      float(&v)[16] = piece.value[run];
      const int left = p.columns - first - 64 * run;
      if (by_head) {
        float heads[2];
        HALO_UNROLL for (int i = 0; i < 2; ++i)
          heads[i] = of.load_head(blockIdx.x, first + 64 * run + 8 * i, 8 * i < left);
        activate<2>(of.activation, heads);
        HALO_UNROLL for (int i = 0; i < 16; ++i) v[i] *= heads[i / 8];
      } else if (p.normalised) {
        HALO_UNROLL for (int i = 0; i < 16; ++i) squares = fmaf(v[i], v[i], squares);
      } else {
        activate<16>(of.activation, v);
        if (of.activation == kSigmoid) {  // which alone does not leave the padding zero
          HALO_UNROLL for (int i = 0; i < 16; ++i) v[i] = i < left ? v[i] : 0;
        }
      }
    }
    if (of.b && !by_head) read(p, b, first, piece, [](float& value, float x) { value *= x; });
    if (p.group) piece.rotate(p.group);
    return squares;
  }

  // The block's largest `peak`, which is NaN if any is, and its sum of `squares`.
  HALO_DEVICE static void reduce(float& peak, float& squares) {
    __shared__ u32 peaks[kThreads / 32];
    __shared__ float sums[kThreads / 32];
    u32 bits = __reduce_max_sync(kFullWarp, __float_as_uint(peak));
    HALO_UNROLL for (int bit = 16; bit; bit /= 2)
      squares += __shfl_xor_sync(kFullWarp, squares, bit);
    if (threadIdx.x % 32 == 0) peaks[threadIdx.x / 32] = bits, sums[threadIdx.x / 32] = squares;
    __syncthreads();
    squares = 0;
    HALO_NO_UNROLL for (int warp = 0; warp < blockDim.x / 32; ++warp)
      bits = max(bits, peaks[warp]), squares += sums[warp];
    peak = __uint_as_float(bits);
  }

  HALO_DEVICE static void run(const Params& p) {
    // Loads and arithmetic alternate in a block, so this is what keeps memory busy.
    if (kVectorised && p.rows_ahead && blockIdx.x + p.rows_ahead < p.rows) {
      const u32 later = blockIdx.x + p.rows_ahead;
      HALO_NO_UNROLL for (int i = 128 * threadIdx.x; i < 2 * p.columns; i += 128 * blockDim.x) {
        if (!p.of.head_dim || !i) prefetch_l2(p.of.a + later * p.of.a_stride + i);
        if (p.of.b_stride) prefetch_l2(p.of.b + later * p.of.b_stride + i);
      }
    }

    // Up the row to find its peak, then back down to round it: the last sweep serves both.
    const int last = (p.columns - 1) / (RowPiece::kColumns * blockDim.x);
    float peak = 0, squares = 0, multiplier = 0;
    HALO_NO_UNROLL for (int step = -last; step <= last; ++step) {
      const int first = RowPiece::first_column((last - abs(step)) * blockDim.x + threadIdx.x);
      RowPiece piece;
      squares += produce(p, first, piece);
      if (step <= 0 && !kIsFp8) peak = piece.peak(peak);
      if (step < 0) continue;

      if (step == 0) {
        float factor = RowPiece::rotation_scale(p.group) * p.of.scale, scale;
        if (!kIsFp8 || p.normalised) reduce(peak, squares);
        if (p.normalised) factor *= rsqrtf(__fdividef(squares, p.columns) + p.eps);
        if constexpr (kIsFp8) {
          scale = p.fp8_scale ? __ldg(p.fp8_scale) : 1.f;
        } else {
          peak *= fabsf(factor);
          scale = p.to_halves ? half_scale(peak) : int8_scale(peak);
        }
        multiplier = __fdividef(factor, scale);
        if (threadIdx.x == 0) p.scales[blockIdx.x] = scale;
      }
      const u64 out = p.out + blockIdx.x * p.out_stride;
      if (!kIsFp8 && p.to_halves) piece.store_halves(out, first, p.columns, multiplier);
      else piece.store<kIsFp8>(out, first, p.columns, multiplier);
    }
  }
};

struct DequantizeParams {
  u64 weight, out;                // rows of both start on 16 bytes
  i64 weight_stride, out_stride;  // bytes between rows
  const float* scales;
  i32 columns, scale_step, dtype, group;
};

// int8 ConvRot weights, scaled and rotated back. The grid is rows by runs of pieces.
struct LinearDequantize {
  using Params = DequantizeParams;
  static constexpr int kThreads = 64, kMinBlocks = 1;

  HALO_DEVICE static void run(const Params& p) {
    const int first = RowPiece::first_column(blockIdx.y * kThreads + threadIdx.x);
    const u64 row = p.weight + blockIdx.x * p.weight_stride;
    RowPiece piece;
    HALO_UNROLL for (int run = 0; run < 4; ++run) {
      const Vector codes = load_vector(row + first + 64 * run, first + 64 * run < p.columns);
      HALO_UNROLL for (int i = 0; i < 16; ++i)
        piece.value[run][i] = float(i32(codes.pair[i / 4] << (24 - i % 4 * 8)) >> 24);
    }
    piece.rotate(p.group);

    const float scale =
        __ldg(p.scales + blockIdx.x * p.scale_step) * RowPiece::rotation_scale(p.group);
    const u64 out = p.out + blockIdx.x * p.out_stride;
    HALO_UNROLL for (int octet = 0; octet < 8; ++octet) {
      const i64 column = first + octet / 2 * 64 + octet % 2 * 8;
      float values[8];
      HALO_UNROLL for (int i = 0; i < 8; ++i)
        values[i] = piece.value[octet / 2][octet % 2 * 8 + i] * scale;
      if (p.dtype != kFloat) {
        store_vector(out + 2 * column, pack(values, p.dtype), column < p.columns);
      } else {
        HALO_UNROLL for (int quad = 0; quad < 2; ++quad) {
          Vector bits;
          HALO_UNROLL for (int i = 0; i < 4; ++i)
            bits.pair[i] = __float_as_uint(values[4 * quad + i]);
          store_vector(out + 4 * column + 16 * quad, bits, column < p.columns);
        }
      }
    }
  }
};

}  // namespace halo
