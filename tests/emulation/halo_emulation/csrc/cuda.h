// What CUDA C++ gives a kernel without any include: qualifiers, built-in variables and intrinsics.
#pragma once

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(claim) \
  ((claim) ? void() : emu::fault("__builtin_assume(%s) is false", #claim))

namespace emu {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

struct Dim {
  u32 x, y, z;
};

// What a compiled variant tells the runtime about itself.
struct Kernel {
  void (*run)(const void* params);
  u32 params_bytes, max_threads;
  const char *constants_begin, *constants_end;
};

// Ends the launch with an error.
[[noreturn]] void fault(const char* format, ...) __attribute__((format(printf, 1, 2)));

void barrier();
u64 shuffle(u32 mask, u64 value, u32 source_lane);
u32 reduce_max(u32 mask, u32 value);
void* dynamic_shared();
void declare_shared(void* array, u32 bytes);
u32 shared_address(const void* pointer);

template <class To, class From>
inline To bits(From from) {
  return __builtin_bit_cast(To, from);
}

template <class Value>
inline Value shuffled(u32 mask, Value value, u32 source_lane) {
  if constexpr (sizeof(Value) == 8)
    return bits<Value>(shuffle(mask, bits<u64>(value), source_lane));
  else
    return bits<Value>(u32(shuffle(mask, bits<u32>(value), source_lane)));
}

}  // namespace emu

extern emu::Dim threadIdx, blockIdx, blockDim, gridDim;

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

extern "C" {
float fmaf(float, float, float) noexcept;
float fmaxf(float, float) noexcept;
float fminf(float, float) noexcept;
float fabsf(float) noexcept;
float sqrtf(float) noexcept;
int abs(int) noexcept;
}
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float x, float y) { return x / y; }

// As CUDA's overloads do, these take a signed and an unsigned operand as unsigned.
template <class A, class B>
inline auto min(A a, B b) -> decltype(a + b) {
  return b < a ? b : a;
}
template <class A, class B>
inline auto max(A a, B b) -> decltype(a + b) {
  return a < b ? b : a;
}

inline float __uint_as_float(unsigned x) { return emu::bits<float>(x); }
inline float __int_as_float(int x) { return emu::bits<float>(x); }
inline unsigned __float_as_uint(float x) { return emu::bits<unsigned>(x); }
inline int __float_as_int(float x) { return emu::bits<int>(x); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const emu::u64 both = emu::u64(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (both >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

template <class Value>
inline Value __ldg(const Value* from) {
  return *from;
}

inline emu::u64 __cvta_generic_to_shared(const void* pointer) {
  return emu::shared_address(pointer);
}
inline void __trap() { emu::fault("the kernel trapped"); }
inline void __syncthreads() { emu::barrier(); }
inline void __syncwarp(unsigned mask = ~0u) { emu::shuffle(mask, 0, 0); }
inline unsigned __reduce_max_sync(unsigned mask, unsigned x) { return emu::reduce_max(mask, x); }
inline bool __any_sync(unsigned mask, bool x) { return emu::reduce_max(mask, x); }

template <class Value>
inline Value __shfl_xor_sync(unsigned mask, Value value, int flipped) {
  return emu::shuffled(mask, value, threadIdx.x % 32 ^ flipped);
}

template <class Value>
inline Value __shfl_sync(unsigned mask, Value value, int source, int width = 32) {
  return emu::shuffled(mask, value, (threadIdx.x % 32 & -width) | (source & (width - 1)));
}
