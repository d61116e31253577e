#include "cuda/runtime.h"

#include <array>
#include <limits>
#include <string>

#include "core/check.h"
#include "cuda/backend.h"

namespace thinly::cuda {
namespace {

constexpr int kMaxDevices = 64;

Target read_target(int device) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, device), "reading the device's properties");
    return value;
  };
  const int major = attribute(cudaDevAttrComputeCapabilityMajor);
  const int minor = attribute(cudaDevAttrComputeCapabilityMinor);
  require(major >= 8, "this GPU has compute capability ", major, ".", minor,
          ", but thinly needs 8.0 or later: use a newer card or the CPU");
  return {major == 9 && minor == 0 ? Backend::kHopper : Backend::kPortable,
          attribute(cudaDevAttrMultiProcessorCount)};
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  const char* remedy = status == cudaErrorInsufficientDriver
                           ? ": update the driver, or rebuild thinly with an nvcc that matches it"
                           : "";
  throw std::runtime_error(std::string("CUDA failed while ") + action + ": " +
                           cudaGetErrorString(status) + remedy);
}

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "finding the current device");
  require(device < kMaxDevices, "thinly can use only the first ", kMaxDevices, " GPUs");
  return device;
}

Target current_target() {
  static std::array<std::atomic<Target>, kMaxDevices> known;
  const int device = current_device();
  std::atomic<Target>& target = known.at(device);
  if (target.load().multiprocessors == 0) target = read_target(device);
  return target;
}

void allow_shared_memory(const void* kernel, std::atomic<uint64_t>& devices) {
  const uint64_t device = uint64_t{1} << current_device();
  if ((devices & device) != 0) return;
  int most = 0;
  cudaFuncAttributes attributes = {};
  const char* action = "reserving shared memory";
  check(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, current_device()),
        action);
  check(cudaFuncGetAttributes(&attributes, kernel), action);
  most -= static_cast<int>(attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most), action);
  devices |= device;
}

void launch_kernel(const Context& context, const void* kernel, const LaunchShape& shape,
                   void* argument) {
  require(shape.blocks <= std::numeric_limits<int>::max(), "the matrix is too large for one call");
  std::array<cudaLaunchAttribute, 2> attributes = {};
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(shape.blocks));
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream);
  config.attrs = attributes.data();
  if (current_target().backend == Backend::kHopper) {
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = 1;
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
    config.numAttrs = shape.cluster > 1 ? 2 : 1;
  }
  check(cudaLaunchKernelExC(&config, kernel, &argument), "launching a kernel");
}

}  // namespace thinly::cuda
