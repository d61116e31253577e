#include "torch/tensors.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <numeric>

#include "core/check.h"
#include "torch/threads.h"

namespace thinly::adapter {
namespace {

using torch::headeronly::ScalarType;

int32_t torch_dtype(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return aoti_torch_dtype_float16();
    case DType::kBFloat16:
      return aoti_torch_dtype_bfloat16();
    case DType::kFloat32:
      return aoti_torch_dtype_float32();
    default:
      return aoti_torch_dtype_float64();
  }
}

Device device_of(const Tensor& tensor) {
  if (tensor.is_cuda()) return Device::kCuda;
  require(tensor.is_cpu(), "thinly runs on the CPU and on CUDA devices only");
  return Device::kCpu;
}

/// Looked up at run time, so that one binary also loads beside a torch built without CUDA.
void* current_stream(int32_t index) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const auto getter = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* symbol =
        dlsym(library != nullptr ? library : RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream");
    require(symbol != nullptr, "this torch was not built for CUDA");
    return reinterpret_cast<Getter>(symbol);
  }();
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(getter(index, &stream));
  return stream;
}

/// From 32 MB up, glibc maps fresh memory for every tensor. Faulting that in by small pages would
/// add a tenth to a sparse product's time. The advice is only a hint, so a refusal is ignored.
void prefer_huge_pages(const Tensor& tensor) {
  constexpr size_t kMappedBytes = size_t{32} << 20;
  constexpr size_t kHugePage = size_t{2} << 20;
  void* start = tensor.data_ptr();
  size_t bytes = tensor.numel() * tensor.element_size();
  if (bytes >= kMappedBytes && std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
}

/// Before 2.13, torch logs a failed allocation with its C++ stack. The caller gets an error that
/// says more, so the log is held back meanwhile.
class QuietAllocation {
 public:
  QuietAllocation()
      : before_(level() == nullptr ? kFatal : std::atomic_ref(*level()).exchange(kFatal)) {}
  QuietAllocation(const QuietAllocation&) = delete;
  ~QuietAllocation() {
    if (before_ != kFatal) std::atomic_ref(*level()).store(before_);
  }

 private:
  static int* level() {
    static int* const found = [] {
      void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
      const bool logs = library != nullptr && dlsym(library, "torch_exception_get_what") == nullptr;
      return logs ? static_cast<int*>(dlsym(library, "FLAGS_caffe2_log_level")) : nullptr;
    }();
    return found;
  }

  static constexpr int kFatal = 3;
  int before_;
};

Shape contiguous_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t i = shape.size(); i > 1; --i) {
    strides[i - 2] = strides[i - 1] * std::max<int64_t>(shape[i - 1], 1);
  }
  return strides;
}

}  // namespace

DType dtype_of(ScalarType type) {
  switch (type) {
    case ScalarType::Half:
      return DType::kFloat16;
    case ScalarType::BFloat16:
      return DType::kBFloat16;
    case ScalarType::Float:
      return DType::kFloat32;
    case ScalarType::Double:
      return DType::kFloat64;
    default:
      reject("expected a tensor of float16, bfloat16, float32 or float64");
  }
}

MutableMatrixView matrix_of(const Tensor& tensor) {
  require(tensor.dim() == 2, "expected a matrix, but got ", tensor.dim(), " dimensions");
  const auto shape = tensor.sizes();
  const auto strides = tensor.strides();
  // The core checks this too, but only after results of such a size have been allocated.
  check_sides("a matrix", shape[0], shape[1]);
  return {tensor.data_ptr(), dtype_of(tensor), shape[0], shape[1], strides[0], strides[1]};
}

MutableVectorView vector_of(const std::optional<Tensor>& tensor) {
  if (!tensor) return {};
  require(tensor->dim() == 1 && tensor->is_contiguous(), "expected a contiguous vector");
  return {tensor->data_ptr(), dtype_of(*tensor), tensor->size(0)};
}

MutableVectorView flat(const Optional& contiguous) {
  if (!contiguous) return {};
  return {contiguous->data_ptr(), dtype_of(*contiguous), contiguous->numel()};
}

void* buffer_of(const char* name, const Tensor& tensor, int64_t bytes) {
  const int64_t actual = tensor.numel() * static_cast<int64_t>(tensor.element_size());
  require(tensor.is_contiguous(), name, " must be contiguous");
  require(actual == bytes, name, " has ", actual, " bytes, but must have ", bytes);
  return tensor.data_ptr();
}

Tensor copy_of(const Tensor& tensor) {
  const Shape shape(tensor.sizes().begin(), tensor.sizes().end());
  int32_t dtype = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &dtype));
  Tensor copy = Call(tensor).allocate(shape, contiguous_strides(shape), dtype);
  const NoGradients scope;
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(copy.get(), tensor.get(), 0));
  return copy;
}

Tensor as_contiguous(const Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : copy_of(tensor);
}

std::optional<Tensor> as_contiguous(const std::optional<Tensor>& tensor) {
  return tensor ? std::optional(as_contiguous(*tensor)) : std::nullopt;
}

Tensor for_vectors(const Tensor& tensor) {
  const bool in_place =
      tensor.is_contiguous() && (is_aligned(tensor.data_ptr(), 16) || tensor.is_cpu());
  return in_place ? tensor : copy_of(tensor);
}

Matrix Matrix::of(const Tensor& tensor) {
  const auto shape = tensor.sizes();
  const auto strides = tensor.strides();
  require(!shape.empty(), "the input needs at least one dimension");
  check_sides("a matrix",
              std::reduce(shape.begin(), shape.end() - 1, int64_t{1}, std::multiplies()),
              shape.back());
  int64_t rows = 1;
  int64_t stride = shape.back() * strides.back();
  for (size_t i = shape.size() - 1; i-- > 0; rows *= shape[i]) {
    if (shape[i] == 1) continue;
    if (rows == 1) stride = strides[i];
    // An empty tensor counts as contiguous whatever its strides, and none of them is followed.
    if (strides[i] != stride * rows && !tensor.is_contiguous()) return of(as_contiguous(tensor));
  }
  return {tensor,
          {tensor.data_ptr(), dtype_of(tensor), rows, shape.back(), stride, strides.back()}};
}

Tensor Matrix::tensor() const {
  const std::array shape = {view.rows, view.cols};
  // A single row's stride is never followed, but cuBLASLt refuses one that is shorter than the row.
  const bool one_row = view.rows == 1 && view.col_stride == 1;
  const std::array strides = {one_row ? std::max(view.row_stride, view.cols) : view.row_stride,
                              view.col_stride};
  if (std::ranges::equal(shape, owner.sizes()) && std::ranges::equal(strides, owner.strides())) {
    return owner;
  }
  AtenTensorHandle result = nullptr;
  TORCH_ERROR_CODE_CHECK(
      aoti_torch__reinterpret_tensor(owner.get(), 2, shape.data(), strides.data(), 0, &result));
  return Tensor(result);
}

Shape shape_with_last(const Tensor& tensor, int64_t last) {
  Shape shape(tensor.sizes().begin(), tensor.sizes().end());
  shape.back() = last;
  return shape;
}

Call::Call(const Tensor& first) : Call(device_of(first), first.get_device_index()) {}

Call::Call(Device device, int32_t index)
    : context_{.device = device, .parallel_for = on_torch_threads}, index_(index) {
  if (device == Device::kCuda) {
    guard_.emplace(index);
    context_.stream = current_stream(index);
  }
}

void Call::check_device(const char* name, const Tensor& tensor) const {
  require(device_of(tensor) == context_.device &&
              (context_.device == Device::kCpu || tensor.get_device_index() == index_),
          name, " is on another device than the other operands");
}

Tensor Call::allocate(const Shape& shape, const Shape& strides, int32_t torch_dtype) const {
  const bool cuda = context_.device == Device::kCuda;
  const int32_t device = cuda ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu();
  AtenTensorHandle tensor = nullptr;
  const QuietAllocation quiet;
  if (aoti_torch_empty_strided(std::ssize(shape), shape.data(), strides.data(), torch_dtype, device,
                               index_, &tensor) != AOTI_TORCH_SUCCESS) {
    // The stable ABI hides torch's own error. Tools that shrink a batch look for these words.
    const int64_t count = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
    throw std::runtime_error(std::string(cuda ? "CUDA" : "CPU") +
                             " out of memory. thinly could not allocate a tensor of " +
                             std::to_string(count) +
                             " elements; use fewer tokens in a call, or free some memory");
  }
  Tensor result(tensor);
  if (!cuda) prefer_huge_pages(result);
  return result;
}

Tensor Call::empty(const Shape& shape, DType dtype) const {
  return allocate(shape, contiguous_strides(shape), torch_dtype(dtype));
}

Tensor Call::empty_bytes(const Shape& shape) const {
  return allocate(shape, contiguous_strides(shape), aoti_torch_dtype_uint8());
}

Tensor Call::empty_like(const MatrixView& like, DType dtype) const {
  const Shape shape = {like.rows, like.cols};
  const bool column_major = like.row_stride == 1 && like.col_stride > 1 && !like.empty();
  return allocate(shape, column_major ? Shape{1, like.rows} : contiguous_strides(shape),
                  torch_dtype(dtype));
}

Workspace Call::workspace(int64_t bytes) {
  if (bytes == 0) return {};
  if (!scratch_ || scratch_->numel() < bytes) {
    scratch_.reset();
    scratch_ = empty_bytes({bytes});
  }
  return {static_cast<std::byte*>(scratch_->data_ptr()), static_cast<size_t>(bytes)};
}

}  // namespace thinly::adapter
