#include "checkpoint/reader.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <system_error>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace thinly {
namespace {

static_assert(std::endian::native == std::endian::little);

// Copying one recurses as deep as it nests, so these go by reference.
using Json = nlohmann::json;

constexpr int64_t kVersion = 2;
constexpr int64_t kMostJsonBytes = 100'000'000;
constexpr const char* kDamaged = "it is truncated, damaged or not a safetensors file: ";

std::string last_error() { return std::generic_category().message(errno); }

/// Returns `use(object)` for the object in `text`. A missing member or a wrong type is damage.
template <class Use>
auto with_object(const char* name, const std::string& text, const Use& use) {
  try {
    const Json object = Json::parse(text);
    require(object.is_object(), name, " is damaged: it is no JSON object");
    return use(object);
  } catch (const Json::exception& error) {
    reject(name, " is truncated or damaged: ", error.what());
  }
}

/// An optional member, which is an empty object or array if it is absent.
template <class Container>
const Container& member(const Json& object, const char* name) {
  static const Container kEmpty;
  const auto found = object.find(name);
  return found == object.end() || found->is_null() ? kEmpty : found->get_ref<const Container&>();
}

int64_t count_in(const Json& value, const char* name, int64_t most) {
  require(value.is_number_unsigned() && value.get<uint64_t>() <= static_cast<uint64_t>(most), name,
          " must be a whole number from 0 to ", most);
  return value.get<int64_t>();
}

/// safetensors has the size in each name, as in "BF16" and "F8_E4M3".
int64_t bits_of(const std::string& dtype) {
  if (dtype == "BOOL") return 8;
  const std::string_view size =
      std::string_view(dtype).substr(std::min(dtype.find_first_of("0123456789"), dtype.size()));
  for (const int bits : {4, 6, 8, 16, 32, 64}) {
    if (size.substr(0, size.find('_')) == std::to_string(bits)) return bits;
  }
  reject("its dtype '", dtype, "' is unknown");
}

LayerRecord record_of(const Json& layer, int64_t version) {
  LayerRecord record = {layer.at("type").get<std::string>(),
                        layer.at("format").get<std::string>(),
                        count_in(layer.at("in_features"), "in_features", kMaxExtent),
                        count_in(layer.at("out_features"), "out_features", kMaxExtent),
                        layer.value("transposed", false),
                        member<std::string>(layer, "dtype"),
                        "",
                        ""};
  constexpr std::array kTypes = {"SparseLinear",      "QuantizedSparseLinear",
                                 "SemiSparseLinear",  "SemiSparseActivationLinear",
                                 "SparseInputLinear", "SparseOutputLinear",
                                 "SparseExperts",     "QuantizedSparseExperts",
                                 "SemiSparseExperts"};
  require(std::ranges::count(kTypes, record.type) == 1, "its type '", record.type,
          "' is unknown: upgrade thinly");
  if (record.type.ends_with("Experts")) {
    record.experts = count_in(layer.at("experts"), "experts", kMaxExtent);
    require(record.experts > 0 && record.out_features % record.experts == 0, "its ",
            record.out_features, " rows are not those of ", record.experts, " experts");
  }
  if (record.type.starts_with("Semi")) {
    const Json& recipe = layer.at("recipe");
    record.algorithm = recipe.at("algorithm").get<std::string>();
    record.operand = version == 1 ? "weights" : recipe.at("operand").get<std::string>();
  }
  return record;
}

}  // namespace

// Without O_NONBLOCK, opening a pipe would wait for its writer.
File::File(const std::filesystem::path& path)
    : descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor < 0) reject("it cannot be opened: ", last_error());
  struct stat about = {};
  if (fstat(descriptor, &about) != 0 || !(S_ISREG(about.st_mode) || S_ISDIR(about.st_mode))) {
    close(descriptor);
    reject("it is a pipe or a device: copy it to a file");
  }
  size = about.st_size;
  is_folder = S_ISDIR(about.st_mode);
}

File::~File() { close(descriptor); }

void File::read(int64_t offset, void* to, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const int64_t count =
        pread(descriptor, static_cast<char*>(to) + done, bytes - done, offset + done);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) reject("it cannot be read: ", last_error());
    require(count > 0, kDamaged, "it ends after ", offset + done, " bytes");
    done += count;
  }
}

std::string File::text(int64_t offset, int64_t bytes) const {
  require(bytes <= kMostJsonBytes, "it has ", bytes, " bytes of JSON, but may have ",
          kMostJsonBytes);
  std::string result(bytes, ' ');
  read(offset, result.data(), bytes);
  return result;
}

std::string Checkpoint::Reader::add_tensors(const std::shared_ptr<const File>& file) {
  uint64_t length = 0;
  file->read(0, &length, sizeof(length));
  require(file->size >= 8 && length <= static_cast<uint64_t>(file->size - 8), kDamaged,
          "its header is longer than it is");
  const int64_t start = 8 + static_cast<int64_t>(length);
  return with_object("its header", file->text(8, start - 8), [&](const Json& header) {
    static const Json kNone = Json::object();
    const Json& metadata = header.contains("__metadata__") ? header.at("__metadata__") : kNone;
    const std::string& signed_by = member<std::string>(metadata, "thinly.checksums");
    auto checksums = with_object(
        "its list of checksums", signed_by.empty() ? "{}" : signed_by,
        [](const Json& list) { return list.get<std::map<std::string, std::string>>(); });
    std::vector<std::pair<int64_t, int64_t>> spans;
    for (const auto& entry : header.get_ref<const Json::object_t&>()) {
      const std::string& name = entry.first;
      if (name == "__metadata__") continue;
      Place place = within("the tensor '" + name + "'", [&] {
        const Json& tensor = entry.second;
        const Json& offsets = tensor.at("data_offsets");
        const int64_t begin =
            count_in(offsets.at(0), "its start, unless the file is truncated,", file->size - start);
        const int64_t end =
            count_in(offsets.at(1), "its end, unless the file is truncated,", file->size - start);
        Place found = {file,        tensor.at("dtype").get<std::string>(),
                       {},          start + begin,
                       end - begin, checksums[name]};
        int64_t bits = bits_of(found.dtype);
        for (const Json& side : tensor.at("shape").get_ref<const Json::array_t&>()) {
          found.shape.push_back(count_in(side, "each side", std::numeric_limits<int64_t>::max()));
          require(!__builtin_mul_overflow(bits, found.shape.back(), &bits), "it is too large");
        }
        require(bits % 8 == 0 && bits / 8 == found.bytes, "its shape and dtype do not fit its ",
                found.bytes, " bytes");
        return found;
      });
      spans.emplace_back(place.offset, place.bytes);
      require(places_.emplace(name, std::move(place)).second, "another shard holds '", name,
              "' too");
    }
    std::ranges::sort(spans);
    int64_t covered = start;
    for (const auto& [offset, bytes] : spans) {
      require(offset == covered, kDamaged, "its tensors overlap or leave a gap");
      covered += bytes;
    }
    require(covered == file->size, kDamaged, "it goes on after its last tensor");
    return member<std::string>(metadata, "thinly");
  });
}

template <class AddShard>
void Checkpoint::Reader::read_manifest(const std::string& text, const AddShard& add_shard) {
  with_object("the manifest", text, [&](const Json& manifest) {
    const int64_t version = count_in(manifest.at("version"), "the version", kMaxExtent);
    require(version >= 1 && version <= kVersion, "it has format version ", version,
            ", but this thinly reads 1 to ", kVersion, ": upgrade thinly");
    has_checksums_ = version > 1;
    for (const auto& layer : member<Json::object_t>(manifest, "layers")) {
      records[layer.first] = within("the layer '" + layer.first + "'",
                                    [&] { return record_of(layer.second, version); });
    }
    for (const Json& shard : member<Json::array_t>(manifest, "shards"))
      add_shard(shard.get<std::string>());
    std::map<std::string, Place> tied;
    for (const auto& [name, source] : member<Json::object_t>(manifest, "tied")) {
      const auto stored = source.template get<std::string>();
      require(has(stored) && !has(name), "'", name, "' is tied to '", stored, "', but ",
              has(name) ? "is stored too" : "that tensor is missing");
      tied.emplace(name, places_.at(stored));
    }
    places_.merge(tied);
  });
}

void Checkpoint::Reader::open_folder(const std::filesystem::path& folder) {
  // A save that was killed may have left the newest files there.
  const auto current = [&](const std::string& name) {
    std::error_code ignored;
    const std::filesystem::path ready = folder / ".thinly-ready" / name;
    return exists(ready, ignored) ? ready : folder / name;
  };
  std::error_code ignored;
  require(exists(current("thinly.json"), ignored),
          "it has no thinly.json: write it with thinly.save or thinly.save_pretrained");
  // Another library's save into this folder leaves thinly's files where they are.
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    const bool rival = name == "model.safetensors" ||
                       (name.starts_with("model-") && name.ends_with(".safetensors"));
    require(!rival || !exists(folder / "config.json", ignored) ||
                exists(folder / ".thinly-ready", ignored),
            "it holds two models, and either may be the newer: delete thinly's files or ", name);
  }
  const std::string manifest = within("thinly.json", [&] {
    const File file(current("thinly.json"));
    return file.text(0, file.size);
  });
  read_manifest(manifest, [&](const std::string& shard) {
    const bool plain =
        shard.find('/') == std::string::npos && shard.find('\0') == std::string::npos;
    require(plain && shard.starts_with("thinly-") && shard.ends_with(".safetensors"), "'", shard,
            "' is not a name that thinly gives a file");
    within("the shard " + shard, [&] { add_tensors(std::make_shared<File>(current(shard))); });
  });
}

Checkpoint::Reader::Reader(const std::filesystem::path& path) : where(path.string()) {
  const auto file = std::make_shared<File>(path);
  if (file->is_folder) {
    // Keeps a save from replacing the files while they are opened. Some file systems have no locks.
    flock(file->descriptor, LOCK_SH);
    open_folder(path);
    return;
  }
  require(path.filename() != "thinly.json", "it is only a part of a checkpoint: pass its folder");
  const std::string manifest = add_tensors(file);
  require(!manifest.empty(),
          "thinly.save did not write it, or it is one shard: pass that one's folder");
  read_manifest(manifest, [](const std::string& /*shard*/) {});
}

StoredTensor Checkpoint::Reader::read(const std::string& name) const {
  require(has(name), "it has no tensor '", name, "'");
  const Place& place = places_.at(name);
  StoredTensor tensor = {place.dtype, place.shape, std::vector<std::byte>(place.bytes)};
  place.file->read(place.offset, tensor.bytes.data(), place.bytes);
  if (!has_checksums_) return tensor;
  std::ostringstream checksum;
  checksum.imbue(std::locale::classic());
  checksum << std::hex << std::setfill('0') << std::setw(16)
           << XXH3_64bits(tensor.bytes.data(), tensor.bytes.size());
  require(checksum.str() == place.checksum, "the tensor '", name,
          "' is damaged: it does not match its checksum, so copy the checkpoint again");
  return tensor;
}

}  // namespace thinly
