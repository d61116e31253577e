// The warpgroup matrix instructions, which cuda::ptx lacks.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "formats/fp8_layout.h"

namespace thinly::cuda::ptx {

enum class Swizzle : uint64_t { kNone = 0, k128Bytes = 1, k64Bytes = 2, k32Bytes = 3 };

constexpr Swizzle swizzle_of(int row_bytes) {
  return row_bytes == 128  ? Swizzle::k128Bytes
         : row_bytes == 64 ? Swizzle::k64Bytes
                           : Swizzle::k32Bytes;
}

/// Where an operand lies in shared memory. The two strides are the PTX manual's leading and stride
/// dimension byte offsets.
struct Descriptor {
  uint64_t bits;

  /// All but the address.
  THINLY_INLINE static constexpr uint64_t layout(uint64_t leading_bytes, uint64_t stride_bytes,
                                                 Swizzle swizzle) {
    return leading_bytes >> 4 << 16 | stride_bytes >> 4 << 32 |
           static_cast<uint64_t>(swizzle) << 62;
  }

  __device__ __forceinline__ static Descriptor at(const void* start, uint64_t layout_bits) {
    return {(shared_address(start) & 0x3FFFF) >> 4 | layout_bits};
  }

  __device__ __forceinline__ static Descriptor of(const void* start, uint64_t leading_bytes,
                                                  uint64_t stride_bytes, Swizzle swizzle) {
    return at(start, layout(leading_bytes, stride_bytes, swizzle));
  }

  /// The address field cannot carry, so only the low word is added to.
  __device__ __forceinline__ Descriptor operator+(uint32_t bytes) const {
    return {(bits & 0xFFFFFFFF00000000) | (static_cast<uint32_t>(bits) + (bytes >> 4))};
  }
};

__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits until at most kPending committed groups are still running.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving reads of the sums above the wait that makes them valid.
template <int kCount>
__device__ __forceinline__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// An asm statement must spell out each of its operands.
// clang-format off
#define THINLY_NAMES_4 "%0, %1, %2, %3"
#define THINLY_NAMES_8 THINLY_NAMES_4 ", %4, %5, %6, %7"
#define THINLY_NAMES_16 THINLY_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define THINLY_NAMES_32 \
  THINLY_NAMES_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define THINLY_NAMES_64 \
  THINLY_NAMES_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, " \
  "%47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, " \
  "%63"
#define THINLY_NAMES_72 THINLY_NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define THINLY_NAMES_88 \
  THINLY_NAMES_72 \
  ", %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87"
#define THINLY_NAMES_96 \
  THINLY_NAMES_88 \
  ", %88, %89, %90, %91, %92, %93, %94, %95"
#define THINLY_NAMES_128 \
  THINLY_NAMES_96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, " \
  "%109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, " \
  "%122, %123, %124, %125, %126, %127"
#define THINLY_EIGHT(i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
  "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define THINLY_SUMS_4 "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
#define THINLY_SUMS_8 THINLY_EIGHT(0)
#define THINLY_SUMS_16 THINLY_SUMS_8, THINLY_EIGHT(8)
#define THINLY_SUMS_32 THINLY_SUMS_16, THINLY_EIGHT(16), THINLY_EIGHT(24)
#define THINLY_SUMS_64 \
  THINLY_SUMS_32, THINLY_EIGHT(32), THINLY_EIGHT(40), THINLY_EIGHT(48), THINLY_EIGHT(56)
#define THINLY_SUMS_72 THINLY_SUMS_64, THINLY_EIGHT(64)
#define THINLY_SUMS_88 THINLY_SUMS_72, THINLY_EIGHT(72), THINLY_EIGHT(80)
#define THINLY_SUMS_96 THINLY_SUMS_88, THINLY_EIGHT(88)
#define THINLY_SUMS_128 \
  THINLY_SUMS_96, THINLY_EIGHT(96), THINLY_EIGHT(104), THINLY_EIGHT(112), THINLY_EIGHT(120)

// The arguments after the count are the numbers of the inputs, which follow the sums.
#define THINLY_SPARSE_WGMMA(count, n, types, a_, b_, meta, selector, add, tail) \
  if constexpr (kCount == count) \
    asm volatile( \
        "{.reg .pred add; setp.ne.b32 add, %" #add ", 0; " \
        "wgmma.mma_async.sp.sync.aligned.m64n%" #n "%" #types " {" THINLY_NAMES_##count "}, " \
        "%" #a_ ", %" #b_ ", %" #meta ", %" #selector ", add, 1, 1%" #tail ";}" \
        : THINLY_SUMS_##count \
        : "n"(2 * count), "C"(SparseTypes<T>::kText), "l"(a.bits), "l"(b.bits), "r"(metadata), \
          "n"(kSelector), "r"(static_cast<int>(accumulate)), "C"(Transposes<T, kTransposedB>::kText))

#define THINLY_DENSE_WGMMA(count, n, types, a_, b_, add, turn_a, turn_b) \
  if constexpr (kCount == count) \
    asm volatile( \
        "{.reg .pred add; setp.ne.b32 add, %" #add ", 0; " \
        "wgmma.mma_async.sync.aligned.m64n%" #n "k16.f32%" #types " {" THINLY_NAMES_##count "}, " \
        "%" #a_ ", %" #b_ ", add, 1, 1, %" #turn_a ", %" #turn_b ";}" \
        : THINLY_SUMS_##count \
        : "n"(2 * count), "C"(OperandTypes<T>::kText), "l"(a.bits), "l"(b.bits), \
          "r"(static_cast<int>(accumulate)), "n"(int{kTransposedA}), "n"(int{kTransposedB}))
// clang-format on

template <class T>
struct SparseTypes {
  static constexpr char kText[] = "k32.f32.bf16.bf16";
};
template <>
struct SparseTypes<Half> {
  static constexpr char kText[] = "k32.f32.f16.f16";
};

template <>
struct SparseTypes<fp8::E4m3> {
  static constexpr char kText[] = "k64.f32.e4m3.e4m3";
};

/// Only 16-bit operands say whether they are transposed.
template <class T, bool kTransposedB>
struct Transposes {
  static constexpr char kText[] = {',', '0', ',', kTransposedB ? '1' : '0', '\0'};
};
template <>
struct Transposes<fp8::E4m3, false> {
  static constexpr char kText[] = " ";
};

/// A copy that ptxas cannot merge with its source. It runs MMAs one at a time if a later one's
/// metadata is made while they are in flight.
__device__ __forceinline__ uint32_t own_copy(uint32_t metadata) {
  asm volatile("mul.lo.u32 %0, %0, %1;" : "+r"(metadata) : "r"(gridDim.z));
  return metadata;
}

/// A sparse MMA reads its metadata after it is issued, and across a branch ptxas forgets that. Call
/// this after the MMA's wait: a store that never happens keeps the register until then.
__device__ __forceinline__ void keep_until_here(uint32_t metadata) {
  asm volatile("{.reg .pred p; setp.eq.u32 p, %1, 4; @p st.volatile.shared.b32 [%1], %0;}"
               :
               : "r"(metadata), "r"(gridDim.z)
               : "memory");
}

/// d (+)= a b, for a 2:4 `a` of 64 rows and a dense `b` of 2 kCount columns, over 64 bytes of b's
/// depth. In 16 bits, kSelector picks the two threads of each four whose `metadata` is read.
template <class T, int kSelector, bool kTransposedB, int kCount>
__device__ __forceinline__ void sparse_wgmma(float (&d)[kCount], Descriptor a, Descriptor b,
                                             uint32_t metadata, bool accumulate) {
  static_assert(kCount == 72 || kCount == 88 || kCount == 96 ||
                (kCount >= 4 && kCount <= 128 && 128 % kCount == 0));
  THINLY_SPARSE_WGMMA(4, 4, 5, 6, 7, 8, 9, 10, 11);
  THINLY_SPARSE_WGMMA(8, 8, 9, 10, 11, 12, 13, 14, 15);
  THINLY_SPARSE_WGMMA(16, 16, 17, 18, 19, 20, 21, 22, 23);
  THINLY_SPARSE_WGMMA(32, 32, 33, 34, 35, 36, 37, 38, 39);
  THINLY_SPARSE_WGMMA(64, 64, 65, 66, 67, 68, 69, 70, 71);
  THINLY_SPARSE_WGMMA(72, 72, 73, 74, 75, 76, 77, 78, 79);
  THINLY_SPARSE_WGMMA(88, 88, 89, 90, 91, 92, 93, 94, 95);
  THINLY_SPARSE_WGMMA(96, 96, 97, 98, 99, 100, 101, 102, 103);
  THINLY_SPARSE_WGMMA(128, 128, 129, 130, 131, 132, 133, 134, 135);
}

/// d (+)= a b, for an `a` of 64 rows and a `b` of 2 kCount columns, over a depth of 16.
template <class T, bool kTransposedA, bool kTransposedB, int kCount>
__device__ __forceinline__ void wgmma(float (&d)[kCount], Descriptor a, Descriptor b,
                                      bool accumulate) {
  static_assert(kCount == 8 || kCount == 16 || kCount == 32 || kCount == 64);
  THINLY_DENSE_WGMMA(8, 8, 9, 10, 11, 12, 13, 14);
  THINLY_DENSE_WGMMA(16, 16, 17, 18, 19, 20, 21, 22);
  THINLY_DENSE_WGMMA(32, 32, 33, 34, 35, 36, 37, 38);
  THINLY_DENSE_WGMMA(64, 64, 65, 66, 67, 68, 69, 70);
}

}  // namespace thinly::cuda::ptx
