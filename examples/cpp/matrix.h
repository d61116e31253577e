// Matrices of doubles on the host: the example's inputs, and the reference for its results.
#pragma once

#include <bit>
#include <cmath>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include "machine.h"

struct Matrix {
  int64_t rows = 0;
  int64_t cols = 0;
  std::vector<double> entries = std::vector<double>(rows * cols);

  double& at(int64_t row, int64_t col) { return entries[row * cols + col]; }
  double at(int64_t row, int64_t col) const { return entries[row * cols + col]; }

  Matrix t() const {
    Matrix result = {cols, rows};
    for (int64_t i = 0; i < rows * cols; ++i) result.at(i % cols, i / cols) = entries[i];
    return result;
  }
};

/// Its entries are never zero, and are exact in bf16.
inline Matrix random_matrix(int64_t rows, int64_t cols, std::mt19937& random) {
  Matrix result = {rows, cols};
  for (double& entry : result.entries) entry = (static_cast<double>(random() % 256) - 127.5) / 128;
  return result;
}

/// a b^T, plus a row of biases if there is one.
inline Matrix product(const Matrix& a, const Matrix& b, const Matrix& bias = {}) {
  Matrix result = {a.rows, b.rows};
  for (int64_t row = 0; row < a.rows; ++row) {
    for (int64_t col = 0; col < b.rows; ++col) {
      double sum = bias.entries.empty() ? 0 : bias.entries[col];
      for (int64_t k = 0; k < a.cols; ++k) sum += a.at(row, k) * b.at(col, k);
      result.at(row, col) = sum;
    }
  }
  return result;
}

inline thinly::MutableMatrixView allocate(Machine& machine, thinly::DType dtype, int64_t rows,
                                          int64_t cols) {
  void* data = machine.allocate(rows * cols * thinly::size_of(dtype));
  return thinly::MutableMatrixView::row_major(data, dtype, rows, cols);
}

inline thinly::MutableVectorView as_vector(const thinly::MutableMatrixView& view) {
  return {view.data, view.dtype, view.rows * view.cols};
}

// A bf16 is the last two bytes of a little-endian fp32, so one loop serves both.
static_assert(std::endian::native == std::endian::little);

inline thinly::MutableMatrixView upload(Machine& machine, thinly::DType dtype, const Matrix& host) {
  const int64_t size = thinly::size_of(dtype);
  std::vector<char> bytes(host.entries.size() * size);
  for (size_t i = 0; i < host.entries.size(); ++i) {
    const auto entry = static_cast<float>(host.entries[i]);
    std::memcpy(&bytes[i * size], reinterpret_cast<const char*>(&entry) + 4 - size, size);
  }
  void* data = machine.upload(bytes.data(), std::ssize(bytes));
  return thinly::MutableMatrixView::row_major(data, dtype, host.rows, host.cols);
}

inline Matrix download(Machine& machine, const thinly::MatrixView& view) {
  const int64_t size = thinly::size_of(view.dtype);
  Matrix host = {view.rows, view.cols};
  std::vector<char> bytes(host.entries.size() * size);
  machine.copy(bytes.data(), view.data, bytes.size());
  for (size_t i = 0; i < host.entries.size(); ++i) {
    float entry = 0;
    std::memcpy(reinterpret_cast<char*>(&entry) + 4 - size, &bytes[i * size], size);
    host.entries[i] = entry;
  }
  return host;
}

/// Prints whether each entry is right, to its own rounding plus that of sums in fp32.
inline bool check(Machine& machine, const std::string& what, const thinly::MatrixView& result,
                  const Matrix& exact) {
  const Matrix actual = download(machine, result);
  const double rounding = result.dtype == thinly::DType::kBFloat16 ? 0x1p-8 : 0x1p-24;
  size_t wrong = 0;
  for (size_t i = 0; i < exact.entries.size(); ++i) {
    const double error = std::abs(actual.entries[i] - exact.entries[i]);
    wrong += !(error <= rounding * std::abs(exact.entries[i]) + 1e-4);
  }
  std::printf("%-42s %zu of %zu wrong\n", what.c_str(), wrong, exact.entries.size());
  return wrong == 0;
}
