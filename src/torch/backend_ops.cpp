// The switch with which tests force a back end.
#include <torch/csrc/stable/library.h>

#include "core/check.h"
#include "thinly/context.h"

namespace thinly::adapter {
namespace {

/// A negative number lifts the cap. Numbers, because string arguments leak in older torches.
void limit_backend(int64_t backend) {
  require(backend <= static_cast<int>(Backend::kHopper), "unknown back end ", backend);
  limit_backends(backend < 0 ? "" : name_of(static_cast<Backend>(backend)));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(thinly, m) { m.def("limit_backend(int backend) -> ()"); }

STABLE_TORCH_LIBRARY_IMPL(thinly, CompositeExplicitAutograd, m) {
  m.impl("limit_backend", TORCH_BOX(&limit_backend));
}

}  // namespace thinly::adapter
