// What every GPU of a back end has.
#pragma once

#include "thinly/context.h"

namespace thinly::cuda {

inline constexpr int kWarpThreads = 32;

/// The widest load or store of one thread.
inline constexpr int kVectorBytes = 16;

/// The shared memory that one block may have. Consumer cards set the portable limit.
constexpr int shared_bytes_of(Backend backend) {
  return (backend == Backend::kHopper ? 227 : 99) * 1024;
}

}  // namespace thinly::cuda
