// Buffers and fixtures for the core's tests.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "formats/portability.h"
#include "thinly/context.h"
#include "thinly/view.h"

namespace thinly::test {

/// Aligned bytes that start as NaN in every dtype, so that anything unwritten shows.
class Buffer {
 public:
  explicit Buffer(int64_t bytes)
      : size_(static_cast<size_t>(bytes)),
        data_(static_cast<std::byte*>(::operator new(size_, kAlignment)),
              [](void* memory) { ::operator delete(memory, kAlignment); }) {
    std::fill_n(data_.get(), size_, std::byte{0xFF});
  }

  template <class T = void>
  T* data() const {
    return reinterpret_cast<T*>(data_.get());
  }
  Workspace workspace() const { return {data_.get(), size_}; }

 private:
  static constexpr std::align_val_t kAlignment{kBufferAlignment};

  size_t size_;
  std::unique_ptr<std::byte, void (*)(void*)> data_;
};

/// A row-major fp32 matrix of seeded normal numbers.
struct RandomMatrix {
  std::vector<float> values;
  MutableMatrixView view;

  RandomMatrix(int64_t rows, int64_t cols, unsigned seed)
      : values(static_cast<size_t>(rows * cols)),
        view(MutableMatrixView::row_major(values.data(), DType::kFloat32, rows, cols)) {
    std::mt19937 generator(seed);
    std::normal_distribution<float> normal;
    for (float& value : values) value = normal(generator);
  }
  RandomMatrix(const RandomMatrix&) = delete;

  double operator()(int64_t row, int64_t col) const { return values.at(row * view.cols + col); }
};

/// Runs a test under each CPU instruction set that the machine has.
class OnEachCpu : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override {
    limit_backends(name_of(GetParam()));
    if (target_of(Device::kCpu).backend != GetParam()) GTEST_SKIP() << "not on this machine";
  }
  void TearDown() override { limit_backends(""); }
};

inline auto cpu_backends() {
  return testing::Values(Backend::kBaseline, Backend::kAvx2, Backend::kAvx512);
}

inline std::string backend_name(const testing::TestParamInfo<Backend>& info) {
  return name_of(info.param);
}

/// The message of the std::invalid_argument that `call` throws, or an empty one.
template <class Call>
std::string rejection(const Call& call) {
  try {
    call();
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "";
}

}  // namespace thinly::test

#define EXPECT_REJECTED(call, words) \
  EXPECT_PRED_FORMAT2(testing::IsSubstring, words, thinly::test::rejection([&] { call; }))
