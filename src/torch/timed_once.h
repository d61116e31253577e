// The planner's estimates are fitted to one kind of card. On any other, a kernel races against
// expanding the first time that an operator meets its product, and the winner stays.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "torch/tensors.h"

namespace thinly::adapter {

struct Untimed {
  std::string product;
  Device device;
  int32_t index;
};

/// The products that `planned` has met on this thread, and that await their race.
std::vector<Untimed>& untimed_products();

/// Times `run` with each of those products sparse and expanded. Returns whether it has.
bool race_untimed(const std::function<void()>& run);

template <auto op>
struct TimedOnce;

template <class Result, class... Arguments, Result (*op)(Arguments...)>
struct TimedOnce<op> {
  static Result call(Arguments... arguments) {
    std::vector<Untimed>& untimed = untimed_products();
    untimed.clear();
    Result result = op(arguments...);
    // The last run gives the bits that later calls will.
    if (!untimed.empty() && race_untimed([&] { op(arguments...); })) return op(arguments...);
    return result;
  }
};

/// An operator with that race in its first call. It must write to none of its arguments.
template <auto op>
inline constexpr auto& timed_once = TimedOnce<op>::call;

}  // namespace thinly::adapter
