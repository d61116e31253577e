// Scratch files for the tests of checkpoints.
#pragma once

#include <filesystem>
#include <fstream>

#include "support.h"
#include "thinly/checkpoint.h"

namespace thinly::test {

using Path = std::filesystem::path;

inline Path stored(const char* name) { return Path(THINLY_TEST_DATA) / name; }

inline std::string contents(const Path& path) {
  std::string bytes(file_size(path), ' ');
  std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes));
  return bytes;
}

struct Scratch {
  Path folder;

  Scratch() {
    std::string name = std::filesystem::temp_directory_path() / "thinly-test-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("no scratch folder");
    folder = name;
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    std::error_code ignored;
    remove_all(folder, ignored);
  }

  Path write(std::string_view bytes, const char* name = "model.safetensors") const {
    std::filesystem::remove(folder / name);
    std::ofstream(folder / name, std::ios::binary) << bytes;
    return folder / name;
  }
};

/// The layer's weight, transposed and with the bias added, as it multiplies `tokens` unit vectors.
inline std::vector<float> unit_products(Layer& layer, int64_t tokens) {
  const int64_t in = layer.in_features();
  std::vector<float> x(tokens * in);
  std::vector<float> y(tokens * layer.out_features());
  for (int64_t i = 0; i < std::min(tokens, in); ++i) x[i * in + i] = 1;
  layer(MatrixView::row_major(x.data(), DType::kFloat32, tokens, in),
        MutableMatrixView::row_major(y.data(), DType::kFloat32, tokens, layer.out_features()));
  return y;
}

/// As `unit_products`, for each expert in turn, in one grouped product.
inline std::vector<float> unit_products(const StoredExperts& experts) {
  const int64_t in = experts.in_features;
  const int64_t tokens = experts.count * in;
  std::vector<float> x(tokens * in);
  std::vector<float> y(tokens * experts.out_features);
  std::vector<int32_t> ends(experts.count);
  for (int64_t i = 0; i < tokens; ++i) {
    x[i * in + i % in] = 1;
    ends[i / in] = static_cast<int32_t>(i + 1);
  }
  const sparse::Input input(MatrixView::row_major(x.data(), DType::kFloat32, tokens, in),
                            {experts.count, ends.data()});
  const auto output =
      MutableMatrixView::row_major(y.data(), DType::kFloat32, tokens, experts.out_features);
  const sparse::Weight w = experts.weight();
  const sparse::Plan plan =
      sparse::plan(target_of(Device::kCpu), w.pattern, sparse::Problem::of(input, w, output));
  sparse::linear({}, plan, input, w, experts.bias(), output,
                 Buffer(plan.workspace_bytes).workspace());
  return y;
}

}  // namespace thinly::test
