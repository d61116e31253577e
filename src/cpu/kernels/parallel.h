#pragma once

#include "thinly/context.h"

namespace thinly::cpu::THINLY_ISA {

/// Runs `task(i)` for each i in [0, count) on the caller's threads.
template <class Task>
void parallel(const Context& context, int64_t count, Task task) {
  const auto run = [](int64_t begin, int64_t end, void* state) {
    for (int64_t i = begin; i < end; ++i) (*static_cast<const Task*>(state))(i);
  };
  if (context.parallel_for == nullptr || count <= 1) {
    run(0, count, &task);
  } else {
    context.parallel_for(count, run, &task);
  }
}

}  // namespace thinly::cpu::THINLY_ISA
