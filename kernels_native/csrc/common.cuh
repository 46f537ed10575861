// Types, conversions and the entry-point macro. Device code includes no toolkit header, so that
// NVRTC compiles it on machines that have no toolkit.
#pragma once

#define HALO_DEVICE __device__ __forceinline__
#define HALO_UNROLL _Pragma("unroll")
#define HALO_NO_UNROLL _Pragma("unroll 1")

// Defines the entry point `name` for a kernel type, which gives Params, kThreads, kMinBlocks and
// run(). The parameter struct stays in constant memory, even when indexed at run time.
#define HALO_KERNEL(name, ...)                                                                 \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__::kThreads, __VA_ARGS__::kMinBlocks) \
      name(const __grid_constant__ __VA_ARGS__::Params params) {                               \
    __VA_ARGS__::run(params);                                                                  \
  }

namespace halo {

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

constexpr u32 kFullWarp = 0xffffffffu;

// Element types, as _launch.py numbers them.
enum DType : i32 { kHalf = 0, kBFloat = 1, kFloat = 2 };

// Eight 16-bit channels: the unit of every global load and store.
struct alignas(16) Vector {
  u32 pair[4];
};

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

HALO_DEVICE void unpack(const Vector& vector, i32 dtype, float (&values)[8]) {
  if (dtype == kBFloat) {
    HALO_UNROLL for (int i = 0; i < 4; ++i)
      unpack_pair<true>(vector.pair[i], values[2 * i], values[2 * i + 1]);
  } else {
    HALO_UNROLL for (int i = 0; i < 4; ++i)
      unpack_pair<false>(vector.pair[i], values[2 * i], values[2 * i + 1]);
  }
}

HALO_DEVICE Vector pack(const float (&values)[8], i32 dtype) {
  Vector vector;
  if (dtype == kBFloat) {
    HALO_UNROLL for (int i = 0; i < 4; ++i)
      vector.pair[i] = pack_pair<true>(values[2 * i], values[2 * i + 1]);
  } else {
    HALO_UNROLL for (int i = 0; i < 4; ++i)
      vector.pair[i] = pack_pair<false>(values[2 * i], values[2 * i + 1]);
  }
  return vector;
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

HALO_DEVICE float load_element(u64 base, i64 index, i32 dtype) {
  if (dtype == kFloat) return __ldg(reinterpret_cast<const float*>(base) + index);
  const u32 bits = __ldg(reinterpret_cast<const u16*>(base) + index);
  float value, unused;
  dtype == kBFloat ? unpack_pair<true>(bits, value, unused)
                   : unpack_pair<false>(bits, value, unused);
  return value;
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

// Keeps the compiler from moving any use of the accumulators across this point.
template <int kSize>
HALO_DEVICE void pin_registers(float (&values)[kSize]) {
  HALO_UNROLL for (int i = 0; i < kSize; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <class Word, int kSize>
HALO_DEVICE void pin_registers(Word (&values)[kSize]) {
  HALO_UNROLL for (int i = 0; i < kSize; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

// A TMA descriptor, which the driver fills in.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Where the pixels of a frame lie, in bytes; channels are contiguous.
struct FrameLayout {
  i64 row_stride;
  i32 pixel_stride;
  i32 dtype;

  HALO_DEVICE i64 offset(int y, int x) const { return y * row_stride + i64(x) * pixel_stride; }
};

}  // namespace halo
