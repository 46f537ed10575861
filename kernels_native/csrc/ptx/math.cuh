// Instructions that a thread issues on its own: conversions, approximations, loads and stores, and
// hints to the compiler. All run from sm_75, unless they say otherwise.
#pragma once
#include "common.cuh"

namespace halo {

template <bool kIsBFloat>
HALO_DEVICE void unpack_pair(u32 bits, float& low, float& high) {
  if constexpr (kIsBFloat) {
    low = __uint_as_float(bits << 16);
    high = __uint_as_float(bits & 0xffff0000u);
  } else {
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
        : "=f"(low), "=f"(high)
        : "r"(bits));
  }
}

HALO_DEVICE u32 round_to_bfloat(float value) {
  const u32 bits = __float_as_uint(value);
  return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

template <bool kIsBFloat>
HALO_DEVICE u32 pack_pair(float low, float high) {
  u32 bits;
#if __CUDA_ARCH__ >= 800
  if constexpr (kIsBFloat) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
  }
#else
  if constexpr (kIsBFloat) {
    bits = round_to_bfloat(low) | round_to_bfloat(high) << 16;
  } else {
    asm("{.reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
        : "=r"(bits)
        : "f"(low), "f"(high));
  }
#endif
  return bits;
}

// Four e4m3 codes, `a` in the lowest byte: rounded to nearest, and saturating. From sm_89, and
// unguarded on purpose: an image for an earlier card must fail to compile.
HALO_DEVICE u32 pack_e4m3(float a, float b, float c, float d) {
  u32 bits;
  asm("{.reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, %2, %1;"
      " cvt.rn.satfinite.e4m3x2.f32 h, %4, %3; mov.b32 %0, {l, h};}"
      : "=r"(bits)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return bits;
}

HALO_DEVICE float exp2_approx(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

HALO_DEVICE float rcp_approx(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

HALO_DEVICE float tanh_approx(float x) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// SiLU of 2 * x in two instructions, before a Winograd transform, which instructions bound rather
// than bandwidth. Its error is within an fp16 rounding, well under what the transform adds anyway.
HALO_DEVICE float silu_of_double(float x) { return fmaf(x, tanh_approx(x), x); }

// NaN if either is, unlike fmaxf. From sm_80.
HALO_DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// (x, y) becomes (x + y, x - y), with no third register.
HALO_DEVICE void butterfly_in_place(float& x, float& y) {
  asm volatile("add.f32 %0, %0, %1; fma.rn.f32 %1, %1, 0fC0000000, %0;" : "+f"(x), "+f"(y));
}

// x += y, then y = a * x + b * y, with no third register.
HALO_DEVICE void combine_in_place(float& x, float& y, float a, float b) {
  asm volatile("add.f32 %0, %0, %1; mul.f32 %1, %1, %3; fma.rn.f32 %1, %0, %2, %1;"
               : "+f"(x), "+f"(y)
               : "f"(a), "f"(b));
}

// Zeros, and no read, when not `valid`.
HALO_DEVICE Vector load_vector(u64 address, bool valid) {
  Vector v{};
  asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4];}"
               : "+r"(v.pair[0]), "+r"(v.pair[1]), "+r"(v.pair[2]), "+r"(v.pair[3])
               : "l"(address), "r"(u32(valid)));
  return v;
}

HALO_DEVICE void store_vector(u64 address, const Vector& v, bool valid) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.b32 [%4], {%0, %1, %2, %3};}"
               :
               : "r"(v.pair[0]), "r"(v.pair[1]), "r"(v.pair[2]), "r"(v.pair[3]), "l"(address),
                 "r"(u32(valid)));
}

// Floats that no kernel in flight writes, from a 16-byte aligned address.
template <int kCount>
HALO_DEVICE void load_constants(const float* from, float (&values)[kCount]) {
  HALO_UNROLL for (int i = 0; i < kCount; i += 4)
    asm volatile("ld.global.nc.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(values[i]), "=f"(values[i + 1]), "=f"(values[i + 2]), "=f"(values[i + 3])
                 : "l"(from + i));
}

HALO_DEVICE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// Four floats from a 16-byte aligned place in shared memory, read anew at each call.
HALO_DEVICE void load_shared_volatile(const void* from, float& a, float& b, float& c, float& d) {
  asm volatile("ld.volatile.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(a), "=f"(b), "=f"(c), "=f"(d)
               : "r"(shared_address(from)));
}

HALO_DEVICE void prefetch_l2(u64 address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Keeps the compiler from moving any use of the accumulators across this point.
template <int kSize>
HALO_DEVICE void pin_registers(float (&values)[kSize]) {
  HALO_UNROLL for (int i = 0; i < kSize; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <class Word, int kSize>
HALO_DEVICE void pin_registers(Word (&values)[kSize]) {
  HALO_UNROLL for (int i = 0; i < kSize; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

// The same value, which the compiler can no longer trace: what follows from it is not hoisted.
HALO_DEVICE u32 opaque(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

// The thread's index, read afresh. What an epilogue derives from it is then recomputed there, not
// held in registers through the main loop, which has none to spare.
HALO_DEVICE u32 fresh_thread_index() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < 1024);
  return index;
}

}  // namespace halo
