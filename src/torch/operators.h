// Registering operators. Each serves every device, and none has a gradient, so all stay private.
#pragma once

#include <torch/csrc/stable/library.h>

#include <string>
#include <string_view>

namespace thinly::adapter {

struct Operator {
  const char* schema;
  void (*boxed)(StableIValue*, uint64_t, uint64_t);

  std::string name() const { return {schema, std::string_view(schema).find('(')}; }
};

}  // namespace thinly::adapter

#define THINLY_REGISTER(operators)                                                    \
  STABLE_TORCH_LIBRARY_FRAGMENT(thinly, m) {                                          \
    for (const Operator& each : (operators)) m.def(each.schema);                      \
  }                                                                                   \
  STABLE_TORCH_LIBRARY_IMPL(thinly, CompositeExplicitAutograd, m) {                   \
    for (const Operator& each : (operators)) m.impl(each.name().c_str(), each.boxed); \
  }
