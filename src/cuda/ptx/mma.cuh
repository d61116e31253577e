// The warp-wide matrix instructions of sm_80 and later, which cuda::ptx lacks.
//
// Lane 4 g + q holds the sums of rows g and g + 8, at columns 2 q and 2 q + 1.
#pragma once

#include "cuda/ptx/warp.cuh"

namespace thinly::cuda::ptx {

template <class T>
struct OperandTypes {
  static constexpr char kText[] = ".bf16.bf16";
};
template <>
struct OperandTypes<Half> {
  static constexpr char kText[] = ".f16.f16";
};

/// Loads four 8x8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix
/// l / 8.
template <bool kTransposed>
__device__ __forceinline__ void load_matrices(uint32_t address, uint32_t (&m)[4]) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(address)
                 : "memory");
  }
}

/// d += a b, for 16 rows and 8 columns over a depth of 16.
template <class T>
__device__ __forceinline__ void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32%10.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "C"(OperandTypes<T>::kText));
}

/// The same for a 2:4 `a`, over a depth of 32. kSelector picks the two lanes of each four whose
/// `metadata` is read.
template <class T, int kSelector>
__device__ __forceinline__ void sparse_mma(float (&d)[4], const uint32_t (&a)[4],
                                           const uint32_t (&b)[4], uint32_t metadata) {
  asm volatile(
      "mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32%14.f32 {%0, %1, %2, %3}, "
      "{%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]),
        "r"(metadata), "n"(kSelector), "C"(OperandTypes<T>::kText));
}

}  // namespace thinly::cuda::ptx
