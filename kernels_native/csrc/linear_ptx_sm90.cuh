// Hopper's 8-bit warpgroup products.
#pragma once
#include "ptx_sm90.cuh"

namespace halo {

#define HALO_REGISTERS_192 HALO_REGISTERS_128 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define HALO_REGISTERS_256 HALO_REGISTERS_192 \
  ", %96, %97, %98, %99, %100, %101, %102, %103" \
  ", %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119" \
  ", %120, %121, %122, %123, %124, %125, %126, %127"
#define HALO_SUMS_96(c) HALO_SUMS_32(c, 0), HALO_SUMS_32(c, 32), HALO_SUMS_32(c, 64)

// d[64 x 256] = a[64 x 32] * b[32 x 256] in int8, plus d if `add`.
HALO_DEVICE void wgmma_bytes(i32 (&d)[128], u64 a, u64 b, bool add) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %130, 0;"
      " wgmma.mma_async.sync.aligned.m64n256k32.s32.s8.s8 {" HALO_REGISTERS_256 "}, %128, %129, p;}"
      : HALO_SUMS_96("+r"), HALO_SUMS_32("+r", 96)
      : "l"(a), "l"(b), "r"(u32(add)));
}

// The same for 192 columns of e4m3.
HALO_DEVICE void wgmma_bytes(float (&d)[96], u64 a, u64 b, bool add) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %98, 0;"
      " wgmma.mma_async.sync.aligned.m64n192k32.f32.e4m3.e4m3 {" HALO_REGISTERS_192 "},"
      " %96, %97, p, 1, 1;}"
      : HALO_SUMS_96("+f")
      : "l"(a), "l"(b), "r"(u32(add)));
}

}  // namespace halo
