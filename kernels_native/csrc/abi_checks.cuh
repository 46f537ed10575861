// The compile-time checks that hold the headers to catalog/abi.py. Each kernel's translation unit uses
// them, in a function that nothing calls.
#pragma once
#include "common.cuh"

// There is no <cstddef> under NVRTC, whose earlier releases lack the built-in too.
#ifdef __CUDACC_RTC__
#define HALO_OFFSET(Struct, field) u64(__INTADDR__(&static_cast<Struct*>(nullptr)->field))
#else
#define HALO_OFFSET(Struct, field) __builtin_offsetof(Struct, field)
#endif

#define HALO_CHECK_VALUE(value, ...) \
  static_assert((__VA_ARGS__) == value, #__VA_ARGS__ " is " #value " in Python")

#define HALO_CHECK_FIELD(Struct, field, offset, Type)                    \
  static_assert(HALO_OFFSET(Struct, field) == offset &&                  \
                    PacksAs<decltype(Struct::field), Type>::value,       \
                #Struct "::" #field " is " #Type " at " #offset " in catalog/abi.py")

// The binding counts the fields, so that a new one cannot hide in what was padding.
#define HALO_CHECK_STRUCT(Struct, size, ...)                                       \
  static_assert(sizeof(Struct) == size, #Struct " has " #size " bytes in catalog/abi.py"); \
  { [[maybe_unused]] const auto [__VA_ARGS__] = Struct{}; }

namespace halo {

// Whether a field of the header's type takes the bytes that Python packs for the other.
template <class InHeader, class InPython>
struct PacksAs {
  static constexpr bool value = false;
};
template <class Type>
struct PacksAs<Type, Type> {
  static constexpr bool value = true;
};
template <class Pointee>
struct PacksAs<Pointee*, u64> {
  static constexpr bool value = true;
};

}  // namespace halo
