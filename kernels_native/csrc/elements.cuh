// Between floats and the element types in memory, by a dtype that is known only at run time.
#pragma once
#include "common.cuh"
#include "ptx/math.cuh"

namespace halo {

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

HALO_DEVICE float load_element(u64 base, i64 index, i32 dtype) {
  if (dtype == kFloat) return __ldg(reinterpret_cast<const float*>(base) + index);
  const u32 bits = __ldg(reinterpret_cast<const u16*>(base) + index);
  float value, unused;
  dtype == kBFloat ? unpack_pair<true>(bits, value, unused)
                   : unpack_pair<false>(bits, value, unused);
  return value;
}

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

template <class Visit>
HALO_DEVICE void with_dtype(i32 dtype, Visit visit) {
  if (dtype == kBFloat)
    visit(Constant<kBFloat>{});
  else if (dtype == kHalf)
    visit(Constant<kHalf>{});
  else
    visit(Constant<kFloat>{});
}

}  // namespace halo
