// What lets one header compile for the host and for CUDA devices.
#pragma once

#include <cstddef>
#include <cstdint>

// Always inlined, so that code built for one instruction set is never linked into another's.
#ifdef __CUDACC__
#define THINLY_INLINE __host__ __device__ __forceinline__
#else
#define THINLY_INLINE inline __attribute__((always_inline))
#endif

#if defined(__CUDA_ARCH__)
#define THINLY_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define THINLY_UNROLL
#else
#define THINLY_UNROLL _Pragma("GCC unroll 32")
#endif

namespace thinly {

template <class T>
THINLY_INLINE constexpr T ceil_div(T value, decltype(+T{}) divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
THINLY_INLINE constexpr T round_up(T value, decltype(+T{}) multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class T>
THINLY_INLINE constexpr T smaller(T a, decltype(+T{}) b) {
  return b < a ? b : a;
}

template <class To, class From>
THINLY_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

}  // namespace thinly
