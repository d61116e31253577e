#include "torch/timed_once.h"

#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <utility>

#include "torch/tuned.h"

namespace thinly::adapter {
namespace {

/// Expanding needs more memory, and a close call could go the other way in the next process.
constexpr double kMargin = 1.2;

/// torch.use_deterministic_algorithms, which the stable ABI does not show.
bool must_repeat() {
  void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  void* context = dlsym(library, "_ZN2at13globalContextEv");
  void* flag = dlsym(library, "_ZNK2at7Context23deterministicAlgorithmsEv");
  return context != nullptr && flag != nullptr &&
         reinterpret_cast<bool (*)(void*)>(flag)(reinterpret_cast<void* (*)()>(context)());
}

double seconds_of(const Call& call, const std::function<void()>& run) {
  using Clock = std::chrono::steady_clock;
  std::chrono::duration<double> least = std::chrono::hours(1);
  wait(call.context());
  // The first round may load a kernel or fill the allocator.
  for (int round = 0; round < 3; ++round) {
    const auto start = Clock::now();
    run();
    run();
    wait(call.context());
    least = std::min<decltype(least)>(least, Clock::now() - start);
  }
  return least.count();
}

}  // namespace

std::vector<Untimed>& untimed_products() {
  thread_local std::vector<Untimed> products;
  return products;
}

bool race_untimed(const std::function<void()>& run) {
  for (const auto& [product, device, index] : std::exchange(untimed_products(), {})) {
    const Call call(device, index);
    if (!may_wait(call.context())) return false;
    choose(product, "sparse");
    if (must_repeat()) continue;
    const double sparse = seconds_of(call, run);
    try {
      choose(product, "expand");
      if (kMargin * seconds_of(call, run) > sparse) choose(product, "sparse");
    } catch (const std::invalid_argument&) {
      // Expanding asks for a derived form. The call comes again with it.
      choose(product, "");
      throw;
    } catch (const std::runtime_error&) {
      // There is no room for the dense matrix.
      choose(product, "sparse");
    }
  }
  return true;
}

}  // namespace thinly::adapter
