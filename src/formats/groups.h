// Which rows belong to a group, on the host and on devices.
#pragma once

#include "formats/portability.h"
#include "thinly/sparse.h"

namespace thinly::sparse {

/// The rows of one group's weight, or of the whole pattern where there are no groups.
THINLY_INLINE constexpr int64_t group_rows(const Pattern& pattern, int64_t groups) {
  return groups > 0 ? pattern.rows / groups : pattern.rows;
}

/// A group's rows of x. They lie inside x whatever the ends hold.
struct GroupTokens {
  int first;
  int count;

  /// Where a group ends. Group -1 ends at 0.
  THINLY_INLINE static int end_of(const int32_t* ends, int group, int tokens) {
    const int end = group < 0 ? 0 : ends[group];
    return end < 0 ? 0 : smaller(end, tokens);
  }

  THINLY_INLINE static GroupTokens of(const int32_t* ends, int group, int tokens) {
    const int begin = end_of(ends, group - 1, tokens);
    const int end = end_of(ends, group, tokens);
    return {begin, end < begin ? 0 : end - begin};
  }
};

}  // namespace thinly::sparse
