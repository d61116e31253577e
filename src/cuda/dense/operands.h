// Operands as a kernel needs them. Copies and arrays are taken from the start of `room`.
#pragma once

#include "core/check.h"
#include "cuda/dense/aligned.h"
#include "cuda/dense/launchers.h"

namespace thinly::cuda {

template <class T>
T* take(Workspace& room, int64_t count) {
  const int64_t bytes = array_bytes(count, sizeof(T));
  check_workspace(room, bytes);
  auto* start = reinterpret_cast<T*>(room.data());
  room = room.subspan(bytes);
  return start;
}

inline MutableMatrixView aligned_like(const MatrixView& matrix, Workspace& room) {
  void* memory = take<std::byte>(room, aligned_bytes(matrix.rows, matrix.cols, matrix.dtype));
  return {memory, matrix.dtype, matrix.rows, matrix.cols, aligned_stride(matrix.cols), 1};
}

inline MatrixView row_major(const Context& context, const MatrixView& matrix, Workspace& room) {
  if (storage_of(matrix) == Storage::kRowMajor || matrix.empty()) return matrix;
  const MutableMatrixView aligned = aligned_like(matrix, room);
  copy(context, matrix, aligned);
  return aligned;
}

/// Row-major or column-major.
inline MatrixView either_major(const Context& context, const MatrixView& matrix, Workspace& room) {
  return storage_of(matrix) == Storage::kOther ? row_major(context, matrix, room) : matrix;
}

/// Where the TMA can store a result. If that is not `result` itself, copy it over afterwards.
inline MutableMatrixView aligned_result(const MutableMatrixView& result, Workspace& room) {
  return storage_of(result) == Storage::kOther ? aligned_like(result, room) : result;
}

}  // namespace thinly::cuda
