// Copying a checkpoint's tensors into a model's, on the host.
//
// memcpy stores past the cache only when one copy is larger than it. A checkpoint is many copies
// that are so only together, and each would first read the memory that it overwrites.
#include <algorithm>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "core/check.h"
#include "torch/operators.h"
#include "torch/tensors.h"
#include "torch/threads.h"

namespace thinly::adapter {
namespace {

constexpr int64_t kLineBytes = 64;
constexpr int64_t kPieceBytes = int64_t{32} << 10;

/// Whole cache lines of `target`.
void copy_lines(char* target, const char* source, int64_t bytes) {
#ifdef __SSE2__
  for (int64_t line = 0; line < bytes; line += kLineBytes) {
    for (int64_t at = line; at < line + kLineBytes; at += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(target + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(source + at)));
    }
  }
  _mm_sfence();
#else
  std::memcpy(target, source, bytes);
#endif
}

/// Both are contiguous, and they do not overlap.
void copy_bytes(const Tensor& target, const Tensor& source) {
  require(target.is_cpu() && source.is_cpu(), "both tensors must be on the CPU");
  const auto bytes = static_cast<int64_t>(source.numel() * source.element_size());
  struct Ends {
    char* to;
    const char* from;
  } ends = {static_cast<char*>(buffer_of("the target", target, bytes)),
            static_cast<const char*>(buffer_of("the source", source, bytes))};
  if (bytes == 0) return;
  const auto unaligned = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(ends.to) % kLineBytes);
  const int64_t head = std::min(unaligned, bytes);
  const int64_t pieces = (bytes - head) / kPieceBytes;
  const int64_t tail = head + pieces * kPieceBytes;
  std::memcpy(ends.to, ends.from, head);
  std::memcpy(ends.to + tail, ends.from + tail, bytes - tail);
  ends = {ends.to + head, ends.from + head};
  const auto copy = [](int64_t begin, int64_t end, void* state) {
    const auto [to, from] = *static_cast<Ends*>(state);
    copy_lines(to + begin * kPieceBytes, from + begin * kPieceBytes, (end - begin) * kPieceBytes);
  };
  on_torch_threads(pieces, copy, &ends);
}

}  // namespace

constexpr Operator kOperators[] = {
    {"copy_bytes(Tensor(a!) target, Tensor source) -> ()", TORCH_BOX(&copy_bytes)},
};
THINLY_REGISTER(kOperators)

}  // namespace thinly::adapter
