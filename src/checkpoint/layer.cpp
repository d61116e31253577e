#include "thinly/layer.h"

#include <cstring>
#include <optional>
#include <unordered_map>

#include "core/check.h"
#include "cuda/memory.h"
#include "formats/number.h"
#include "formats/sparse_layout.h"

namespace thinly {
namespace {

using sparse::Format;
using sparse::Pattern;

/// Memory on one device, which lasts as long as this does.
class Arena {
 public:
  explicit Arena(const Context& context) : context_(context) {}

  std::byte* allocate(int64_t bytes) {
    constexpr std::align_val_t kAlignment{kBufferAlignment};
    // Even an empty array gets an address, since null would mean that it is absent.
    bytes = std::max<int64_t>(bytes, 1);
    Block block = context_.device == Device::kCuda
                      ? Block(cuda::allocate(bytes), cuda::release)
                      : Block(::operator new(bytes, kAlignment),
                              [](void* memory) { ::operator delete(memory, kAlignment); });
    return static_cast<std::byte*>(blocks_.emplace_back(std::move(block)).get());
  }

  const void* copy(const void* host, int64_t bytes) {
    std::byte* room = allocate(bytes);
    if (bytes == 0) return room;
    if (context_.device == Device::kCpu) return std::memcpy(room, host, bytes);
    cuda::upload(context_.stream, room, host, bytes);
    return room;
  }

  template <class T>
  const T* copy_array(const T* host, int64_t count) {
    return static_cast<const T*>(copy(host, count * int64_t{sizeof(T)}));
  }

  VectorView copy_as(const VectorView& host, DType dtype) {
    if (host.dtype == dtype) return {copy(host.data, host.size * size_of(dtype)), dtype, host.size};
    std::vector<std::byte> bytes(host.size * size_of(dtype));
    for (int64_t i = 0; i < host.size; ++i) write({bytes.data(), dtype}, i, read<double>(host, i));
    return copy_as({bytes.data(), dtype, host.size}, dtype);
  }

 private:
  using Block = std::unique_ptr<void, void (*)(void*)>;

  Context context_;
  std::vector<Block> blocks_;
};

}  // namespace

struct Layer::State {
  Context context;
  DType dtype;
  Arena arena;
  sparse::Weight weight;
  VectorView bias = {};
  std::vector<uint8_t> host_bitmask = {};  ///< From which forms are derived when a plan first asks.
  std::optional<Pattern> csr = {};
  std::unordered_map<sparse::Key, sparse::Plan, sparse::Key::Hash> plans = {};
  Workspace workspace = {};

  Pattern on_host() const {
    Pattern host = weight.pattern;
    host.bitmask = host_bitmask.data();
    return host;
  }

  /// Copies a pattern with offsets and columns.
  Pattern copy_indices(Pattern pattern) {
    if (context.device == Device::kCpu && pattern.format == Format::kCsr &&
        pattern.cols <= 1 << 16) {
      const std::vector<uint16_t> narrow(pattern.column_indices,
                                         pattern.column_indices + pattern.kept);
      pattern.narrow_columns = arena.copy_array(narrow.data(), pattern.kept);
    }
    pattern.row_offsets = arena.copy_array(pattern.row_offsets, index_rows(pattern) + 1);
    pattern.column_indices = arena.copy_array(pattern.column_indices, pattern.kept);
    if (pattern.sources != nullptr)
      pattern.sources = arena.copy_array(pattern.sources, pattern.kept);
    return pattern;
  }

  const Pattern& as_csr() {
    if (csr) return *csr;
    const int64_t kept = count_kept(on_host());
    std::vector<int64_t> offsets(weight.pattern.rows + 1);
    std::vector<int32_t> columns(kept);
    std::vector<int32_t> sources(weight.pattern.format == Format::kTwoFour ? kept : 0);
    return csr.emplace(
        copy_indices(to_csr(on_host(), {offsets.data(), columns.data(), sources.data()})));
  }

  /// Only on a GPU.
  void add_row_offsets() {
    std::vector<int64_t> offsets(weight.pattern.rows + 1);
    count_rows(on_host(), offsets.data());
    weight.pattern.row_offsets = arena.copy_array(offsets.data(), std::ssize(offsets));
  }

  void add_gaps() {
    Arena host({});
    const int64_t bytes = gaps_bytes(weight.pattern);
    std::byte* gaps = host.allocate(bytes);
    find_gaps(on_host(), gaps);
    weight.pattern.gaps = arena.copy(gaps, bytes);
  }

  const sparse::Plan& plan_for(const Pattern& pattern, const sparse::Problem& problem) {
    const Target target = target_of(context.device);
    const sparse::Key key = key_of(target, pattern, problem);
    const auto found = plans.find(key);
    if (found != plans.end()) return found->second;
    return plans.emplace(key, sparse_plan(target, pattern, problem)).first->second;
  }

  /// A captured graph may still use the old one, so that stays. Doubling bounds what they add up
  /// to.
  Workspace room_for(int64_t bytes) {
    if (bytes > std::ssize(workspace)) {
      bytes = std::max<int64_t>(bytes, 2 * std::ssize(workspace));
      workspace = {arena.allocate(bytes), static_cast<size_t>(bytes)};
    }
    return workspace;
  }
};

Layer::Layer(const Context& context, const sparse::Weight& weight, const VectorView& bias,
             DType dtype) {
  const auto& [pattern, values, scales, each_row] = weight;
  const bool quantised = values.dtype == DType::kFloat8;
  validate(pattern);
  require(!pattern.flipped, "a layer takes a pattern that is not flipped");
  if (!quantised) check_arithmetic("the values", values.dtype);
  require(values.size == pattern.slots && (values.size == 0 || values.data != nullptr),
          "the pattern has ", pattern.slots, " slots, but there are ", values.size, " values");
  require(!quantised || pattern.rows == 0 || scales != nullptr,
          "float8 values need a scale for each row");
  check_per_feature({}, "the bias", bias, pattern.rows);
  // What has no kernel is refused now, and not at the first call.
  sparse_plan(target_of(context.device), pattern,
              {.dtype = dtype,
               .tokens = 1,
               .encoding = quantised ? sparse::Encoding::kFp8Rows : sparse::Encoding::kPlain});

  state_ = std::make_unique<State>(State{context, dtype, Arena(context), weight});
  State& state = *state_;
  Pattern& own = state.weight.pattern;
  own.gaps = nullptr;
  own.narrow_columns = nullptr;
  if (pattern.has_bitmask()) {
    state.host_bitmask.assign(pattern.bitmask,
                              pattern.bitmask + pattern.rows * ceil_div(pattern.cols, 8));
    own.bitmask = context.device == Device::kCpu
                      ? state.host_bitmask.data()
                      : state.arena.copy_array(pattern.bitmask, std::ssize(state.host_bitmask));
    if (context.device == Device::kCuda && pattern.format == Format::kBitmask)
      state.add_row_offsets();
  } else {
    own = state.copy_indices(own);
  }
  state.weight.values = state.arena.copy_as(values, quantised ? DType::kFloat8 : dtype);
  state.weight.scales = quantised ? state.arena.copy_array(scales, pattern.rows) : nullptr;
  if (bias.data != nullptr) {
    const bool too_wide = context.device == Device::kCuda && bias.dtype == DType::kFloat64;
    state.bias = state.arena.copy_as(bias, too_wide ? DType::kFloat32 : bias.dtype);
  }
}

Layer::Layer(Layer&&) noexcept = default;
Layer& Layer::operator=(Layer&&) noexcept = default;
Layer::~Layer() = default;

int64_t Layer::in_features() const { return state_->weight.pattern.cols; }
int64_t Layer::out_features() const { return state_->weight.pattern.rows; }
DType Layer::dtype() const { return state_->dtype; }

void Layer::operator()(const MatrixView& x, const MutableMatrixView& y) {
  State& state = *state_;
  check_dtype("x", x.dtype, state.dtype);
  check_shape("x", x, x.rows, in_features());
  check_shape("y", y, x.rows, out_features());
  const auto problem = sparse::Problem::of(x, state.weight, y);
  sparse::Plan plan = state.plan_for(state.weight.pattern, problem);
  if (plan.needs_gaps && state.weight.pattern.gaps == nullptr) state.add_gaps();
  sparse::Weight weight = state.weight;
  if (plan.needs_csr) {
    weight.pattern = state.as_csr();
    plan = state.plan_for(weight.pattern, problem);
  }
  linear(state.context, plan, x, weight, state.bias, y, state.room_for(plan.workspace_bytes));
}

}  // namespace thinly
