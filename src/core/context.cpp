#include "thinly/context.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>

#include "core/check.h"
#include "core/kernels.h"
#include "cpu/backend.h"
#include "cuda/backend.h"

namespace thinly {
namespace {

constexpr std::array<const char*, 5> kBackendNames = {"baseline", "avx2", "avx512", "portable",
                                                      "hopper"};

// Aligned to its size, so that its atomic needs no library.
struct alignas(8) Limits {
  Backend cpu = Backend::kAvx512;
  Backend cuda = Backend::kHopper;
};

Limits parse_limits(std::string_view names) {
  Limits limits;
  while (!names.empty()) {
    const std::string_view name = names.substr(0, names.find(','));
    const auto* found = std::find(kBackendNames.begin(), kBackendNames.end(), name);
    require(found != kBackendNames.end(), "THINLY_BACKEND names '", name,
            "', but the back ends are baseline, avx2, avx512, portable and hopper");
    const auto backend = static_cast<Backend>(found - kBackendNames.begin());
    (Target{backend}.is_cpu() ? limits.cpu : limits.cuda) = backend;
    names.remove_prefix(std::min(name.size() + 1, names.size()));
  }
  return limits;
}

std::atomic<Limits>& limits() {
  static std::atomic<Limits> current = [] {
    const char* names = std::getenv("THINLY_BACKEND");
    return parse_limits(names == nullptr ? "" : names);
  }();
  return current;
}

}  // namespace

const char* name_of(Backend backend) { return kBackendNames.at(static_cast<size_t>(backend)); }

void limit_backends(std::string_view names) { limits() = parse_limits(names); }

Target target_of(Device device) {
  const Limits limit = limits();
  if (device == Device::kCpu) return {std::min(cpu::best_backend(), limit.cpu), 0};
  Target target = cuda::current_target();
  target.backend = std::min(target.backend, limit.cuda);
  return target;
}

const Kernels& kernels_of(Device device) {
  const Backend backend = target_of(device).backend;
  return device == Device::kCpu ? cpu::kernels(backend) : cuda::kernels();
}

}  // namespace thinly
