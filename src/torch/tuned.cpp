#include "torch/tuned.h"

#include <algorithm>
#include <bit>
#include <iomanip>
#include <map>
#include <mutex>
#include <sstream>
#include <unordered_map>
#include <utility>

#include "torch/operators.h"
#include "torch/timed_once.h"

namespace thinly::adapter {
namespace {

using sparse::Pattern;
using sparse::Plan;
using sparse::Problem;

constexpr const char* kExpand = "expand";
constexpr size_t kMostPlans = 1 << 14;

struct Store {
  std::mutex mutex;
  std::unordered_map<sparse::Key, Plan, sparse::Key::Hash> plans;
  /// From a product's name to that of its kernel.
  std::map<std::string, std::string> choices;
  /// While `tune` watches: a line for each product that is asked for.
  std::optional<std::string> seen;
};

Store& store() {
  static Store the_store;
  return the_store;
}

/// What a choice holds for. Patterns that differ only a little in their count are timed as one.
std::string name_of(const Target& target, const Pattern& pattern, const Problem& problem) {
  std::ostringstream name;
  name << name_of(target.backend) << "/" << target.multiprocessors << " format "
       << static_cast<int>(pattern.format) << (pattern.flipped ? " flipped " : " ") << pattern.rows
       << "x" << pattern.cols << " by " << pattern.block_rows << "x" << pattern.block_cols << " "
       << std::scientific << std::setprecision(1) << static_cast<double>(pattern.slots)
       << " product " << static_cast<int>(problem.product) << " " << name_of(problem.dtype)
       << " encoding " << static_cast<int>(problem.encoding) << (problem.fused ? " fused " : " ")
       << problem.tokens;
  if (problem.groups > 0) name << " in " << problem.groups << " groups";
  return name.str();
}

/// An operator expands a flipped pattern as it is stored.
bool can_expand(Pattern pattern, const Problem& problem) {
  pattern.flipped = false;
  return sparse::may_expand(pattern, problem);
}

std::optional<Plan> tuned(Store& store, const Target& target, const Pattern& pattern,
                          const Problem& problem) {
  if (store.choices.empty() && !store.seen) return {};
  const std::string name = name_of(target, pattern, problem);
  const auto choice = store.choices.find(name);
  const std::string way = choice == store.choices.end() ? "" : choice->second;
  std::optional<Plan> found;
  std::string line = name;
  for (const Plan& plan : sparse::sparse_plans(target, pattern, problem)) {
    const std::string words = sparse::describe(target, plan);
    line.append("\t").append(words);
    if (words == way) found = plan;
  }
  if (can_expand(pattern, problem)) line.append("\t").append(kExpand);
  if (store.seen) store.seen->append(line).append("\n");
  return way == kExpand ? Plan{.reason = "tuning found a dense product faster"} : found;
}

/// It is `untimed` only while its race is still to come.
Plan make(Store& store, const Call& call, const Pattern& pattern, Problem problem) {
  const Target target = call.target();
  if (const auto plan = tuned(store, target, pattern, problem)) return *plan;
  Plan plan = sparse::plan(target, pattern, problem);
  plan.untimed =
      !target.timed && plan.kernel != sparse::Kernel::kExpand && can_expand(pattern, problem);
  if (!plan.untimed) return plan;
  // One race stands for all counts of tokens up to the same power of two.
  problem.tokens = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(problem.tokens)));
  const std::string name = name_of(target, pattern, problem).append(" at most");
  if (const auto winner = store.choices.find(name); winner != store.choices.end()) {
    plan.untimed = false;
    return winner->second == kExpand ? Plan{.reason = "a dense product was faster on this card"}
                                     : plan;
  }
  auto& waiting = untimed_products();
  if (std::ranges::find(waiting, name, &Untimed::product) == waiting.end()) {
    const Device device = call.context().device;
    waiting.push_back(
        {name, device,
         device == Device::kCpu ? -1 : torch::stable::accelerator::getCurrentDeviceIndex()});
  }
  return plan;
}

/// Returns what was seen since the last call: each product's name and its ways, between tabs.
std::string watch(bool from_now_on) {
  Store& known = store();
  const std::lock_guard lock(known.mutex);
  known.plans.clear();
  return std::exchange(known.seen, from_now_on ? std::optional<std::string>("") : std::nullopt)
      .value_or("");
}

/// The switch with which tests force a back end.
void limit(const std::string& names) { limit_backends(names); }

}  // namespace

void choose(const std::string& product, const std::string& way) {
  Store& known = store();
  const std::lock_guard lock(known.mutex);
  if (product.empty()) {
    known.choices.clear();
  } else if (way.empty()) {
    known.choices.erase(product);
  } else if (std::exchange(known.choices[product], way) == way) {
    return;
  }
  known.plans.clear();
}

Plan planned(const Call& call, const Pattern& pattern, const Problem& problem) {
  const sparse::Key key = sparse::key_of(call.target(), pattern, problem);
  Store& known = store();
  const std::lock_guard lock(known.mutex);
  if (const auto found = known.plans.find(key); found != known.plans.end()) return found->second;
  if (known.plans.size() >= kMostPlans) known.plans.clear();
  const Plan plan = make(known, call, pattern, problem);
  if (!plan.untimed) known.plans.emplace(key, plan);
  return plan;
}

constexpr Operator kOperators[] = {
    {"tuning_watch(bool from_now_on) -> str", TORCH_BOX(&watch)},
    {"tuning_choose(str product, str way) -> ()", TORCH_BOX(&choose)},
    {"limit_backends(str names) -> ()", TORCH_BOX(&limit)},
};
THINLY_REGISTER(kOperators)

}  // namespace thinly::adapter
