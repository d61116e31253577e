// A checkpoint's files: their headers and their manifest, checked, and their tensors on demand.
#pragma once

#include <map>

#include "core/check.h"
#include "thinly/checkpoint.h"

namespace thinly {

/// A regular file or a folder, open for reading. It is not mapped, so one that shrinks is only an
/// error.
class File {
 public:
  explicit File(const std::filesystem::path& path);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  void read(int64_t offset, void* to, int64_t bytes) const;
  std::string text(int64_t offset, int64_t bytes) const;

  int descriptor;
  int64_t size = 0;
  bool is_folder = false;
};

/// What the manifest says of a layer.
struct LayerRecord {
  std::string type;
  std::string format;
  int64_t in_features;
  int64_t out_features;
  bool transposed;
  std::string dtype;      ///< Of a quantised layer.
  std::string algorithm;  ///< This and the next are of a recipe.
  std::string operand;
  int64_t experts = 0;  ///< How many experts' rows `out_features` counts.
};

class Checkpoint::Reader {
 public:
  explicit Reader(const std::filesystem::path& path);

  bool has(const std::string& name) const { return places_.contains(name); }
  StoredTensor read(const std::string& name) const;

  std::string where;
  std::map<std::string, LayerRecord> records;

 private:
  struct Place {
    std::shared_ptr<const File> file;
    std::string dtype;
    std::vector<int64_t> shape;
    int64_t offset;
    int64_t bytes;
    std::string checksum;
  };

  void open_folder(const std::filesystem::path& folder);

  /// Returns the manifest in the file's metadata, if it has one.
  std::string add_tensors(const std::shared_ptr<const File>& file);

  /// `add_shard(name)` is called for each shard, before the names of tensors are looked up.
  template <class AddShard>
  void read_manifest(const std::string& text, const AddShard& add_shard);

  std::map<std::string, Place> places_;
  bool has_checksums_ = false;
};

/// Returns `work()`. If that refuses something, the message says where.
template <class Work>
auto within(const std::string& where, const Work& work) {
  try {
    return work();
  } catch (const std::invalid_argument& error) {
    constexpr std::string_view kStart = "thinly: ";
    const std::string_view message = error.what();
    reject(where, ": ", message.substr(message.starts_with(kStart) ? kStart.size() : 0));
  }
}

}  // namespace thinly
