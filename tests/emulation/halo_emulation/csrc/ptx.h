// One function for each PTX instruction, named after it. translate.py turns inline PTX into calls
// of these, with the operands in their order and vectors flattened.
#pragma once
#include "cuda.h"

namespace emu::ptx {

// An output operand as the register type that its constraint names.
template <class Register, class Value>
inline Register& as(Value& value) {
  static_assert(sizeof(Register) == sizeof(Value), "the operand does not fit its constraint");
  return reinterpret_cast<Register&>(value);
}

inline void mov_u32(u32& d, u32 a) { d = a; }
inline void mov_b32(u32& d, u16 low, u16 high) { d = low | u32(high) << 16; }
inline void mov_b32(u16& low, u16& high, u32 a) { low = a, high = a >> 16; }
inline void cvt_u32_u16(u32& d, u16 a) { d = a; }
inline void setp_ne_u32(bool& p, u32 a, u32 b) { p = a != b; }

inline void bar(u32, u32 threads) {
  if (threads != blockDim.x) fault("a barrier for part of a block is not emulated");
  barrier();
}

inline void add_f32(float& d, float a, float b) { d = a + b; }
inline void mul_f32(float& d, float a, float b) { d = a * b; }
inline void fma_rn_f32(float& d, float a, float b, float c) { d = fmaf(a, b, c); }
inline void max_NaN_f32(float& d, float a, float b) { d = a != a || a > b ? a : b; }
void add_f16x2(u32& d, u32 a, u32 b);
void sub_f16x2(u32& d, u32 a, u32 b);
void max_f16x2(u32& d, u32 a, u32 b);
void fma_rn_f16x2(u32& d, u32 a, u32 b, u32 c);
void ex2_approx_f16(u16& d, u16 a);
void ex2_approx_ftz_f32(float& d, float a);
void rcp_approx_ftz_f32(float& d, float a);
void tanh_approx_f32(float& d, float a);

void cvt_f32_f16(float& d, u16 a);
void cvt_rn_f16_f32(u16& d, float a);
void cvt_rn_f16x2_f32(u32& d, float high, float low);
void cvt_rn_bf16x2_f32(u32& d, float high, float low);
void cvt_rn_satfinite_e4m3x2_f32(u16& d, float high, float low);

void ld_global_v4_b32(u32& d0, u32& d1, u32& d2, u32& d3, u64 from);
void ld_global_v4_f32(float& d0, float& d1, float& d2, float& d3, u64 from);
void ld_shared_v4_f32(float& d0, float& d1, float& d2, float& d3, u32 from);
void st_global_v4_b32(u64 to, u32 a0, u32 a1, u32 a2, u32 a3);
// A hint: it may name any address.
inline void prefetch_global_L2(u64) {}

void cp_async_shared_global(u32 to, u64 from, u32 bytes, u32 source_bytes);
inline void cp_async_shared_global(u32 to, u64 from, u32 bytes, bool ignore_source) {
  cp_async_shared_global(to, from, bytes, ignore_source ? 0u : bytes);
}
void cp_async_commit_group();
void cp_async_wait_group(u32 pending);
void cp_async_wait_all();

void ldmatrix_m8n8_x4_shared_b16(u32& d0, u32& d1, u32& d2, u32& d3, u32 row);
void ldmatrix_m8n8_x4_trans_shared_b16(u32& d0, u32& d1, u32& d2, u32& d3, u32 row);

// By reference, so that the loads are the runtime's, which the sanitizer does not slow down.
#define EMU_A_B \
  const u32 &a0, const u32 &a1, const u32 &a2, const u32 &a3, const u32 &b0, const u32 &b1
#define EMU_MMA(Sum)                                                                       \
  Sum &d0, Sum &d1, Sum &d2, Sum &d3, EMU_A_B, const Sum &c0, const Sum &c1, const Sum &c2, \
      const Sum &c3
void mma_m16n8k16_row_col_f32_f16_f16_f32(EMU_MMA(float));
void mma_m16n8k16_row_col_f32_bf16_bf16_f32(EMU_MMA(float));
void mma_m16n8k32_row_col_f32_e4m3_e4m3_f32(EMU_MMA(float));
void mma_m16n8k32_row_col_s32_s8_s8_s32(EMU_MMA(u32));
void mma_m16n8k16_row_col_f16_f16_f16_f16(u32& d0, u32& d1, EMU_A_B, const u32& c0, const u32& c1);

}  // namespace emu::ptx
