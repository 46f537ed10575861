// The instructions of ptx.h that need the runtime or are too long to inline.
#include "ptx.h"

#include <immintrin.h>

#include <array>
#include <cstring>

#include "runtime.h"

namespace emu::ptx {
namespace {

float flushed(float x) { return fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }

u16 to_fp16(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }

u16 to_bf16(float x) {
  const u32 word = bits<u32>(x);
  return x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
}

u8 to_e4m3(float x) {
  if (x != x) return 0x7f;
  const float size = fminf(fabsf(x), 448);
  // Eight steps to a binade. The subnormals have the step of the lowest, 2^-6.
  const int exponent = max(int(bits<u32>(size) >> 23) - 127, -6);
  const int steps = __builtin_rintf(__builtin_ldexpf(size, 3 - exponent));
  return (bits<u32>(x) >> 24 & 0x80) | (8 * (exponent + 6) + steps);
}

const std::array<float, 256> kE4m3Values = [] {
  std::array<float, 256> values;
  for (int code = 0; code < 256; ++code) {
    const int exponent = code >> 3 & 15, steps = code % 8 + (exponent ? 8 : 0);
    const float size =
        code % 128 == 127 ? __builtin_nanf("") : __builtin_ldexpf(steps, max(exponent, 1) - 10);
    values[code] = code < 128 ? size : -size;
  }
  return values;
}();

enum Operand { kFp16, kBf16, kE4m3, kInt8 };

// One register of all 32 lanes is a row-major matrix of 8 rows of 16 bytes, four lanes to a row.
template <Operand kType, int kWidth>
void widen(const u32 (&lanes)[32], float (&matrix)[8][kWidth]) {
  float* to = matrix[0];
  for (int i = 0; i < 8 * kWidth; ++i) {
    if constexpr (kType == kFp16) {
      const __m128i eight = _mm_load_si128(reinterpret_cast<const __m128i*>(lanes) + i / 8);
      _mm256_storeu_ps(to + i, _mm256_cvtph_ps(eight));
      i += 7;
    } else if constexpr (kType == kBf16) {
      to[i] = bits<float>(u32(reinterpret_cast<const u16*>(lanes)[i]) << 16);
    } else if constexpr (kType == kE4m3) {
      to[i] = kE4m3Values[reinterpret_cast<const u8*>(lanes)[i]];
    } else {
      to[i] = reinterpret_cast<const signed char*>(lanes)[i];
    }
  }
}

void require_whole(const Warp& w) {
  if (w.live != ~0u) fault("a matrix instruction needs 32 lanes, and has only %#x", w.live);
}

// A's registers are its top left, bottom left, top right and bottom right. B's are its top and
// bottom, transposed. One instruction's int8 products sum to at most 2^19, exact in fp32.
template <Operand kType>
void multiply(Warp& w) {
  require_whole(w);
  constexpr int kWidth = kType == kFp16 || kType == kBf16 ? 8 : 16;
  float a[4][8][kWidth], b[2][8][kWidth];
  for (int i = 0; i < 4; ++i) widen<kType>(w.a[i], a[i]);
  for (int i = 0; i < 2; ++i) widen<kType>(w.b[i], b[i]);
  __m256 b_rows[2][kWidth];
  for (int side = 0; side < 2; ++side) {
    for (int k = 0; k < kWidth; ++k) {
      const auto& m = b[side];
      b_rows[side][k] =
          __m256{m[0][k], m[1][k], m[2][k], m[3][k], m[4][k], m[5][k], m[6][k], m[7][k]};
    }
  }
  for (int top = 0; top < 2; ++top) {
    __m256 rows[8] = {};
    for (int side = 0; side < 2; ++side) {
      for (int k = 0; k < kWidth; ++k) {
        for (int m = 0; m < 8; ++m) rows[m] += a[2 * side + top][m][k] * b_rows[side][k];
      }
    }
    for (int m = 0; m < 8; ++m) {
      for (int n = 0; n < 8; ++n) {
        if constexpr (kType == kInt8)
          w.sum.word[8 * top + m][n] += int(rows[m][n]);
        else
          w.sum.real[8 * top + m][n] += rows[m][n];
      }
    }
  }
}

// A lane has two neighbouring sums in row lane / 4, and two more eight rows down.
template <Operand kType, class Sum>
[[gnu::always_inline]] inline void mma(EMU_MMA(Sum)) {
  Warp& w = *warp;
  const u32 lane = threadIdx.x % 32;
  w.a[0][lane] = a0, w.a[1][lane] = a1, w.a[2][lane] = a2, w.a[3][lane] = a3;
  w.b[0][lane] = b0, w.b[1][lane] = b1;
  Sum* own = reinterpret_cast<Sum*>(&w.sum) + 2 * lane;
  own[0] = c0, own[1] = c1, own[64] = c2, own[65] = c3;
  gather(multiply<kType>);
  d0 = own[0], d1 = own[1], d2 = own[64], d3 = own[65];
}

// Lanes 8 i to 8 i + 7 give the rows of matrix i, which becomes every lane's register i.
template <bool kIsTransposed>
[[gnu::always_inline]] inline void ldmatrix(u32& d0, u32& d1, u32& d2, u32& d3, u32 row) {
  Warp& w = *warp;
  const u32 lane = threadIdx.x % 32;
  w.value[lane] = u64(shared_memory(row, 16, "read"));
  gather([](Warp& w) {
    require_whole(w);
    for (int i = 0; i < 32; ++i) {
      const u16* from = reinterpret_cast<const u16*>(w.value[i]);
      u16* matrix = reinterpret_cast<u16*>(w.a[i / 8]);
      if constexpr (kIsTransposed)
        for (int j = 0; j < 8; ++j) matrix[8 * j + i % 8] = from[j];
      else
        memcpy(matrix + i % 8 * 8, from, 16);
    }
  });
  d0 = w.a[0][lane], d1 = w.a[1][lane], d2 = w.a[2][lane], d3 = w.a[3][lane];
}

template <class Word>
void read_four(const u8* from, Word& d0, Word& d1, Word& d2, Word& d3) {
  const Word* words = reinterpret_cast<const Word*>(from);
  d0 = words[0], d1 = words[1], d2 = words[2], d3 = words[3];
}

}  // namespace

void ex2_approx_ftz_f32(float& d, float a) { d = flushed(__builtin_exp2f(a)); }
void rcp_approx_ftz_f32(float& d, float a) { d = flushed(1 / flushed(a)); }
void tanh_approx_f32(float& d, float a) { d = __builtin_tanhf(a); }

void cvt_f32_f16(float& d, u16 a) { d = _cvtsh_ss(a); }
void cvt_rn_f16_f32(u16& d, float a) { d = to_fp16(a); }
void cvt_rn_f16x2_f32(u32& d, float high, float low) { mov_b32(d, to_fp16(low), to_fp16(high)); }
void add_f16x2(u32& d, u32 a, u32 b) {
  cvt_rn_f16x2_f32(d, _cvtsh_ss(a >> 16) + _cvtsh_ss(b >> 16), _cvtsh_ss(a) + _cvtsh_ss(b));
}
void sub_f16x2(u32& d, u32 a, u32 b) { add_f16x2(d, a, b ^ 0x80008000u); }
void max_f16x2(u32& d, u32 a, u32 b) {
  auto half = [&](int at) { return fmaxf(_cvtsh_ss(a >> at), _cvtsh_ss(b >> at)); };
  cvt_rn_f16x2_f32(d, half(16), half(0));
}
void fma_rn_f16x2(u32& d, u32 a, u32 b, u32 c) {
  auto half = [&](int at) { return fmaf(_cvtsh_ss(a >> at), _cvtsh_ss(b >> at), _cvtsh_ss(c >> at)); };
  cvt_rn_f16x2_f32(d, half(16), half(0));
}
void ex2_approx_f16(u16& d, u16 a) { d = to_fp16(__builtin_exp2f(_cvtsh_ss(a))); }
void cvt_rn_bf16x2_f32(u32& d, float high, float low) { mov_b32(d, to_bf16(low), to_bf16(high)); }
void cvt_rn_satfinite_e4m3x2_f32(u16& d, float high, float low) {
  d = to_e4m3(low) | to_e4m3(high) << 8;
}

void ld_global_v4_b32(u32& d0, u32& d1, u32& d2, u32& d3, u64 from) {
  EMU_NOTE_SITE();
  read_four(global_memory(from, 16, "read"), d0, d1, d2, d3);
}

void ld_global_v4_f32(float& d0, float& d1, float& d2, float& d3, u64 from) {
  EMU_NOTE_SITE();
  read_four(global_memory(from, 16, "read"), d0, d1, d2, d3);
}

void ld_shared_v4_f32(float& d0, float& d1, float& d2, float& d3, u32 from) {
  EMU_NOTE_SITE();
  read_four(shared_memory(from, 16, "read"), d0, d1, d2, d3);
}

void st_global_v4_b32(u64 to, u32 a0, u32 a1, u32 a2, u32 a3) {
  EMU_NOTE_SITE();
  const u32 words[] = {a0, a1, a2, a3};
  memcpy(global_memory(to, 16, "write"), words, 16);
}

// The destination is poison from the issue to the wait: on a card it may hold old or new data.
void cp_async_shared_global(u32 to, u64 from, u32 bytes, u32 source_bytes) {
  EMU_NOTE_SITE();
  if (bytes > 16 || (source_bytes && source_bytes != bytes))
    fault("cp.async of %u out of %u bytes is not emulated", source_bytes, bytes);
  AsyncCopy copy{shared_memory(to, bytes, "write"), {}, bytes, thread->committed_groups};
  if (source_bytes) memcpy(copy.data, global_memory(from, bytes, "read"), bytes);
  memset(copy.to, kPoison, bytes);
  thread->copies.push_back(copy);
}

void cp_async_commit_group() { ++thread->committed_groups; }

void cp_async_wait_group(u32 pending) {
  auto& copies = thread->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group + pending < thread->committed_groups; ++copy)
    memcpy(copy->to, copy->data, copy->bytes);
  copies.erase(copies.begin(), copy);
}

void cp_async_wait_all() {
  cp_async_commit_group();
  cp_async_wait_group(0);
}

void ldmatrix_m8n8_x4_shared_b16(u32& d0, u32& d1, u32& d2, u32& d3, u32 row) {
  EMU_NOTE_SITE();
  ldmatrix<false>(d0, d1, d2, d3, row);
}

void ldmatrix_m8n8_x4_trans_shared_b16(u32& d0, u32& d1, u32& d2, u32& d3, u32 row) {
  EMU_NOTE_SITE();
  ldmatrix<true>(d0, d1, d2, d3, row);
}

#define EMU_DEFINE_MMA(name, type, Sum)                                \
  void name(EMU_MMA(Sum)) {                                            \
    EMU_NOTE_SITE();                                                   \
    mma<type>(d0, d1, d2, d3, a0, a1, a2, a3, b0, b1, c0, c1, c2, c3); \
  }
EMU_DEFINE_MMA(mma_m16n8k16_row_col_f32_f16_f16_f32, kFp16, float)
EMU_DEFINE_MMA(mma_m16n8k16_row_col_f32_bf16_bf16_f32, kBf16, float)
EMU_DEFINE_MMA(mma_m16n8k32_row_col_f32_e4m3_e4m3_f32, kE4m3, float)
EMU_DEFINE_MMA(mma_m16n8k32_row_col_s32_s8_s8_s32, kInt8, u32)

// Summed in fp32 and rounded once an instruction.
void mma_m16n8k16_row_col_f16_f16_f16_f16(u32& d0, u32& d1, EMU_A_B, const u32& c0, const u32& c1) {
  EMU_NOTE_SITE();
  float s[4] = {_cvtsh_ss(c0), _cvtsh_ss(c0 >> 16), _cvtsh_ss(c1), _cvtsh_ss(c1 >> 16)};
  mma<kFp16>(s[0], s[1], s[2], s[3], a0, a1, a2, a3, b0, b1, s[0], s[1], s[2], s[3]);
  mov_b32(d0, to_fp16(s[0]), to_fp16(s[1]));
  mov_b32(d1, to_fp16(s[2]), to_fp16(s[3]));
}

}  // namespace emu::ptx
