// Reading what `thinly.save` and `thinly.save_pretrained` wrote, in any version of
// docs/file-format.md. Link with thinly::checkpoint.
//
// A damaged checkpoint throws std::invalid_argument. Opening checks every length in it against its
// files, and reading a tensor checks that tensor's checksum.
#pragma once

#include <filesystem>
#include <optional>

#include "thinly/layer.h"

namespace thinly {

/// Row-major and little-endian.
struct StoredTensor {
  std::string dtype;  ///< As safetensors names it, such as "BF16" or "I64".
  std::vector<int64_t> shape;
  std::vector<std::byte> bytes;
};

/// One matrix of a module of experts, in host memory, for `sparse::linear` with `sparse::Groups`.
struct StoredExperts {
  int64_t count = 0;
  int64_t in_features = 0;
  int64_t out_features = 0;  ///< Of one expert.
  StoredTensor bitmask = {};
  StoredTensor values = {};
  StoredTensor scales = {};  ///< Empty unless the values are FP8.
  StoredTensor biases = {};  ///< May be empty.

  /// These two point into the tensors.
  sparse::Weight weight() const;
  VectorView bias() const;
};

class Checkpoint {
 public:
  /// A file or a folder. Its files stay open, so a later save there changes nothing here.
  explicit Checkpoint(const std::filesystem::path& path);

  /// The names of the layers that have a sparse weight, sorted.
  std::vector<std::string> layers() const;

  /// One of those, on the context's device, in its own dtype unless another is given. It may
  /// outlive the checkpoint. A layer that trains in 2:4 comes with its present mask, and without
  /// its FP8.
  Layer layer(const std::string& name, const Context& context = {},
              std::optional<DType> dtype = {}) const;

  /// The names of the sparse matrices of experts, sorted.
  std::vector<std::string> experts() const;

  /// One of those, validated. Experts that train in 2:4 come with their present masks.
  StoredExperts experts(const std::string& name) const;

  /// Any tensor, such as "embedding.weight", in host memory.
  StoredTensor tensor(const std::string& name) const;

 private:
  class Reader;
  std::shared_ptr<const Reader> reader_;
};

}  // namespace thinly
