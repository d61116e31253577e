// From a layer's record and tensors to a `Layer`, or to `StoredExperts`.
#include "thinly/checkpoint.h"

#include <algorithm>
#include <functional>

#include "checkpoint/reader.h"
#include "formats/sparse_layout.h"
#include "formats/two_four_mask.h"

namespace thinly {
namespace {

using Shape = std::vector<int64_t>;
using sparse::Pattern;

constexpr std::array<std::string_view, 5> kStoredNames = {"F16", "BF16", "F32", "F64", "F8_E4M3"};

template <class T>
const T* elements(const StoredTensor& tensor) {
  return reinterpret_cast<const T*>(tensor.bytes.data());
}

VectorView numbers(const StoredTensor& tensor) {
  const auto* found = std::ranges::find(kStoredNames, tensor.dtype);
  require(found != kStoredNames.end(), "it has a tensor of ", tensor.dtype, " where floats belong");
  const auto dtype = static_cast<DType>(found - kStoredNames.begin());
  return {tensor.bytes.data(), dtype, std::ssize(tensor.bytes) / size_of(dtype)};
}

std::string words(const Shape& shape) {
  std::string sides;
  for (const int64_t side : shape) sides += (sides.empty() ? "" : ", ") + std::to_string(side);
  return "(" + sides + ")";
}

bool has_sparse_weight(const LayerRecord& record) {
  return record.type == "SparseLinear" || record.type == "QuantizedSparseLinear" ||
         (record.type == "SemiSparseLinear" && record.operand == "weights");
}

bool has_sparse_experts(const LayerRecord& record) {
  return record.experts > 0 && (record.type != "SemiSparseExperts" || record.operand == "weights");
}

/// One layer's tensors, by their own short names.
struct Parts {
  std::function<bool(const std::string&)> has;
  std::function<StoredTensor(const std::string&)> read;

  /// An empty `dtype` stands for any.
  StoredTensor expect(const std::string& name, const Shape& shape,
                      const std::string& dtype = "") const {
    StoredTensor tensor = read(name);
    require(tensor.shape == shape && (dtype.empty() || tensor.dtype == dtype), "its ", name, " is ",
            tensor.dtype, " ", words(tensor.shape), ", but must be ", dtype,
            dtype.empty() ? "" : " ", words(shape));
    return tensor;
  }
};

/// A weight in host memory.
struct HostWeight {
  StoredTensor first = {};  ///< The bitmask or the offsets.
  StoredTensor columns = {};
  StoredTensor values = {};
  Pattern pattern = {};
};

HostWeight fixed_weight(const Parts& parts, const LayerRecord& record) {
  const int64_t rows = record.out_features;
  const int64_t cols = record.in_features;
  const StoredTensor shape = parts.expect("pattern_shape", {4}, "I64");
  const auto* sides = elements<int64_t>(shape);
  const bool blocks = record.format == "block";
  require(sides[0] == rows && sides[1] == cols && (blocks || (sides[2] == 1 && sides[3] == 1)),
          "its pattern_shape is ", words({sides, sides + 4}), ", but it is ", rows, " x ", cols,
          " and ", record.format);
  require(blocks || record.format == "2:4" || record.format == "unstructured", "its format '",
          record.format, "' is unknown");

  HostWeight w = {.values = parts.read("values")};
  const int64_t count = w.values.shape.empty() ? 0 : w.values.shape[0];
  Shape expected = {count};
  if (record.format == "2:4" || (!blocks && parts.has("bitmask"))) {
    w.first = parts.expect("bitmask", {rows, ceil_div(cols, 8)}, "U8");
    w.pattern = record.format == "2:4" ? sparse::two_four_pattern(rows, cols)
                                       : sparse::bitmask_pattern(rows, cols, count);
    w.pattern.bitmask = elements<uint8_t>(w.first);
    if (record.format == "2:4") expected = {rows, sparse::two_four_row_slots(cols)};
  } else {
    w.pattern = blocks ? sparse::block_pattern(rows, cols, sides[2], sides[3], count)
                       : sparse::csr_pattern(rows, cols, count);
    w.first = parts.expect("row_offsets", {index_rows(w.pattern) + 1}, "I64");
    w.columns = parts.expect("column_indices", {count}, "I32");
    w.pattern.row_offsets = elements<int64_t>(w.first);
    w.pattern.column_indices = elements<int32_t>(w.columns);
    if (blocks) expected = {count, sides[2], sides[3]};
  }
  require(w.values.shape == expected, "its values are ", words(w.values.shape), ", but must be ",
          words(expected));
  return w;
}

two_four::Algorithm algorithm_named(const std::string& name) {
  if (name == "magnitude" || name == "tiled") return two_four::Algorithm::kMagnitude;
  require(name == "signed" || name == "causal", "its algorithm '", name, "' is unknown");
  return name == "signed" ? two_four::Algorithm::kSigned : two_four::Algorithm::kCausal;
}

/// Chooses the mask that a layer in training would, and fixes it.
HostWeight masked_weight(const Parts& parts, const LayerRecord& record, const Context& host) {
  using two_four::kBlock;
  const int64_t rows = record.out_features;
  const int64_t cols = record.in_features;
  const StoredTensor stored =
      parts.expect(parts.has("unmasked") ? "unmasked" : "weight",
                   record.transposed ? Shape{cols, rows} : Shape{rows, cols});
  const DType dtype = numbers(stored).dtype;
  const auto as_stored =
      MatrixView::row_major(stored.bytes.data(), dtype, stored.shape[0], stored.shape[1]);
  const MatrixView matrix = record.transposed ? as_stored.t() : as_stored;
  std::vector<uint64_t> tiles(two_four::tile_mask_bytes(rows, cols) / sizeof(uint64_t));
  two_four::tile(host, matrix, algorithm_named(record.algorithm),
                 {.tile_mask = reinterpret_cast<uint8_t*>(tiles.data())});

  HostWeight w;
  const int64_t row_bytes = ceil_div(cols, kBlock);
  w.first.bytes.resize(rows * row_bytes);
  for (int64_t i = 0; i < rows * row_bytes; ++i) {
    const int64_t row = i / row_bytes;
    const auto mask = two_four::from_tile_mask(tiles[row / kBlock * row_bytes + i % row_bytes]);
    w.first.bytes[i] = static_cast<std::byte>(mask >> row % kBlock * kBlock);
  }
  w.pattern = sparse::two_four_pattern(rows, cols, elements<uint8_t>(w.first));
  w.values = {stored.dtype, {}, std::vector<std::byte>(w.pattern.slots * size_of(dtype))};
  sparse::gather(host, w.pattern, matrix, {w.values.bytes.data(), dtype, w.pattern.slots}, {});
  return w;
}

DType dtype_named(const std::string& name) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
    if (name == name_of(dtype)) return dtype;
  }
  reject("its dtype '", name, "' is unknown");
}

Layer layer_of(const Parts& parts, const LayerRecord& record, const Context& context,
               std::optional<DType> dtype) {
  require(!has_sparse_experts(record), "it holds experts: read it with experts()");
  require(has_sparse_weight(record), "it is a ", record.type,
          " with a dense weight: read that with tensor()");
  const bool quantised = record.type == "QuantizedSparseLinear";
  const HostWeight w = record.type == "SemiSparseLinear"
                           ? masked_weight(parts, record, {.parallel_for = context.parallel_for})
                           : fixed_weight(parts, record);
  const VectorView values = numbers(w.values);
  require(quantised == (values.dtype == DType::kFloat8), "a ", record.type,
          " cannot have values of ", w.values.dtype);
  const StoredTensor scales =
      quantised ? parts.expect("scales", {record.out_features}, "F32") : StoredTensor{};
  const StoredTensor bias =
      parts.has("bias") ? parts.expect("bias", {record.out_features}) : StoredTensor{"F32", {}, {}};
  return {context,
          {w.pattern, values, elements<float>(scales)},
          numbers(bias),
          dtype.value_or(quantised ? dtype_named(record.dtype) : values.dtype)};
}

void append(StoredTensor& to, const StoredTensor& more) {
  to.dtype = more.dtype;
  to.bytes.insert(to.bytes.end(), more.bytes.begin(), more.bytes.end());
}

/// As `masked_weight`, for each expert by itself, so that no tile lies in two.
HostWeight masked_experts(const Parts& parts, const LayerRecord& record) {
  LayerRecord one = record;
  one.out_features /= record.experts;
  Shape sides = {one.out_features, one.in_features};
  if (record.transposed) std::ranges::reverse(sides);
  const StoredTensor all = parts.expect(parts.has("unmasked") ? "unmasked" : "weight",
                                        {record.experts, sides[0], sides[1]});
  const int64_t bytes = std::ssize(all.bytes) / record.experts;
  require(bytes > 0, "its experts have no weights");
  HostWeight w;
  for (auto start = all.bytes.begin(); start != all.bytes.end(); start += bytes) {
    const auto matrix = [&](const std::string&) {
      return StoredTensor{all.dtype, sides, {start, start + bytes}};
    };
    const HostWeight next = masked_weight({parts.has, matrix}, one, {});
    append(w.first, next.first);
    append(w.values, next.values);
  }
  w.first.dtype = "U8";
  w.first.shape = {record.out_features, ceil_div(record.in_features, 8)};
  w.values.shape = {record.out_features, sparse::two_four_row_slots(record.in_features)};
  return w;
}

StoredExperts experts_of(const Parts& parts, const LayerRecord& record) {
  require(record.format == "2:4", "experts cannot be ", record.format);
  const bool quantised = record.type == "QuantizedSparseExperts";
  HostWeight w = record.type == "SemiSparseExperts" ? masked_experts(parts, record)
                                                    : fixed_weight(parts, record);
  require(quantised == (numbers(w.values).dtype == DType::kFloat8), "a ", record.type,
          " cannot have values of ", w.values.dtype);
  StoredExperts experts = {record.experts, record.in_features, record.out_features / record.experts,
                           std::move(w.first), std::move(w.values)};
  if (quantised) experts.scales = parts.expect("scales", {record.out_features}, "F32");
  if (parts.has("bias"))
    experts.biases = parts.expect("bias", {experts.count, experts.out_features});
  require(experts.bias().dtype != DType::kFloat8, "its bias cannot be FP8");
  sparse::validate(experts.weight().pattern);
  return experts;
}

}  // namespace

sparse::Weight StoredExperts::weight() const {
  return {sparse::two_four_pattern(count * out_features, in_features, elements<uint8_t>(bitmask)),
          numbers(values), scales.bytes.empty() ? nullptr : elements<float>(scales)};
}

VectorView StoredExperts::bias() const {
  return biases.bytes.empty() ? VectorView{} : numbers(biases);
}

Checkpoint::Checkpoint(const std::filesystem::path& path)
    : reader_(within(path.string(), [&] { return std::make_shared<const Reader>(path); })) {}

std::vector<std::string> Checkpoint::layers() const {
  std::vector<std::string> names;
  for (const auto& [name, record] : reader_->records) {
    if (has_sparse_weight(record)) names.push_back(name);
  }
  return names;
}

std::vector<std::string> Checkpoint::experts() const {
  std::vector<std::string> names;
  for (const auto& [name, record] : reader_->records) {
    if (has_sparse_experts(record)) names.push_back(name);
  }
  return names;
}

StoredExperts Checkpoint::experts(const std::string& name) const {
  // What the dense module has keeps its name there, such as "down_proj_bias".
  const auto key = [&](const std::string& part) {
    if (part == "weight") return name;
    return name + (part == "bias" || part == "unmasked" ? "_" : ".") + part;
  };
  const Parts parts = {[&](const std::string& part) { return reader_->has(key(part)); },
                       [&](const std::string& part) { return reader_->read(key(part)); }};
  return within(reader_->where + ": the experts '" + name + "'", [&] {
    const auto found = reader_->records.find(name);
    require(found != reader_->records.end() && has_sparse_experts(found->second),
            "no sparse experts have that name: experts() lists them");
    return experts_of(parts, found->second);
  });
}

Layer Checkpoint::layer(const std::string& name, const Context& context,
                        std::optional<DType> dtype) const {
  // A model that is one layer has no name for it.
  const std::string prefix = name.empty() ? "" : name + ".";
  const Parts parts = {[&](const std::string& part) { return reader_->has(prefix + part); },
                       [&](const std::string& part) { return reader_->read(prefix + part); }};
  return within(reader_->where + ": the layer '" + name + "'", [&] {
    const auto found = reader_->records.find(name);
    require(found != reader_->records.end(), "no sparse layer has that name: layers() lists them");
    return layer_of(parts, found->second, context, dtype);
  });
}

StoredTensor Checkpoint::tensor(const std::string& name) const {
  // Beside transformers, a layer's dense weight lies under another name.
  const std::string moved = name.ends_with(".weight")
                                ? name.substr(0, name.rfind('.')) + ".unmasked"
                                : name + "_unmasked";
  return within(reader_->where, [&] { return reader_->read(reader_->has(moved) ? moved : name); });
}

}  // namespace thinly
