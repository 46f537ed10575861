// Types and the entry-point macro. Device code includes no toolkit header, so that NVRTC compiles
// it on machines that have none. Inline PTX stands only in ptx/, so that the rest is plain C++.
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

// Element types.
enum DType : i32 { kHalf = 0, kBFloat = 1, kFloat = 2 };

// Eight 16-bit channels: the unit of every global load and store.
struct alignas(16) Vector {
  u32 pair[4];
};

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
