// The passes over a hidden activation, shared by every back end. See thinly/hidden.h.
//
// The unit of work is a run: 16 features of one token. A record's 256 runs are numbered in the
// order of their eight packed values, and each has two neighbouring bytes of metadata.
#pragma once

#include "formats/activation.h"
#include "formats/tile_rule.h"
#include "formats/two_four_layout.h"

// A GPU keeps a run in registers. On a CPU, unrolling every form would only slow the build.
#ifdef __CUDA_ARCH__
#define THINLY_UNROLL_ON_GPU _Pragma("unroll")
#else
#define THINLY_UNROLL_ON_GPU
#endif

namespace thinly::hidden {

inline constexpr int kRunCols = 16;
inline constexpr int kRecordRuns = 256;

/// `activate` or `deactivate`. The second of each pair is for `up`.
struct PassCall {
  fused::Activation activation;
  bool backward;
  bool gated;
  MatrixView dense[2];  ///< Forward, the arguments. Backward, the gradient alone.
  void* arguments[2];   ///< Forward writes them unless they are null, and backward reads them.
  void* outputs[2];
  float* maxima[2];
  uint8_t* metadata = nullptr;
  bool in_vectors = false;  ///< Whether the dense rows are contiguous and aligned.
};

/// 16-bit elements stay two to a word.
template <class T, int kCount>
struct Elements {
  using Word = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  static constexpr int kWords = kCount * sizeof(T) / sizeof(Word);

  Word words[kWords] = {};

  THINLY_INLINE T operator[](int i) const {
    if constexpr (sizeof(T) == 2) {
      return {static_cast<uint16_t>(words[i / 2] >> (i % 2 * 16))};
    } else {
      return bit_cast<T>(words[i]);
    }
  }

  /// The element must still be zero.
  THINLY_INLINE void set(int i, T value) {
    if constexpr (sizeof(T) == 2) {
      words[i / 2] |= uint32_t{value.bits} << (i % 2 * 16);
    } else {
      words[i] = bit_cast<Word>(value);
    }
  }

  THINLY_INLINE void load(const T* from) {
#ifdef __CUDA_ARCH__
#pragma unroll
    for (int w = 0; w < kWords; w += 4) {
      const uint4 four = reinterpret_cast<const uint4*>(from)[w / 4];
      memcpy(&words[w], &four, sizeof(four));
    }
#else
    __builtin_memcpy(words, from, sizeof(words));
#endif
  }

  THINLY_INLINE void store(T* to) const {
#ifdef __CUDA_ARCH__
#pragma unroll
    for (int w = 0; w < kWords; w += 4) {
      // The compiler would split a plain assignment into four stores.
      __stwb(reinterpret_cast<uint4*>(to) + w / 4,
             {words[w], words[w + 1], words[w + 2], words[w + 3]});
    }
#else
    __builtin_memcpy(static_cast<void*>(to), words, sizeof(words));
#endif
  }
};

/// Where a run lies in the dense matrices and in the packed ones.
struct Place {
  int row;
  int col;
  int64_t values;
  int64_t metadata;

  /// Tasks go along the dense rows, and each is a record.
  THINLY_INLINE static Place of(const two_four::Layout& layout, uint32_t task, uint32_t run) {
    using namespace two_four;
    const auto steps = static_cast<uint32_t>(layout.steps);
    const auto row = static_cast<int>(run / 32 * 8 + run % 8);
    const auto col = static_cast<int>(run / 8 % 4 * kRunCols);
    const int64_t record = layout.record(task / steps, task % steps);
    return {static_cast<int>(task / steps) * kRecordSide + row,
            static_cast<int>(task % steps) * kRecordSide + col,
            record * kRecordValues + value_index(row, col),
            record * kRecordMetadataBytes + metadata_index(row, col)};
  }
};

/// What lies outside the matrix is zero, which every activation maps to zero.
template <class T>
THINLY_INLINE Elements<T, kRunCols> load_run(const PassCall& call, int which, const Place& place) {
  const MatrixView& matrix = call.dense[which];
  const int present = place.row < matrix.rows ? static_cast<int>(matrix.cols) - place.col : 0;
  Elements<T, kRunCols> run;
  if (call.in_vectors && present >= kRunCols) {
    run.load(static_cast<const T*>(matrix.data) + place.row * matrix.row_stride + place.col);
  } else if (present > 0) {
    const T* from = &at<T>(matrix, place.row, place.col);
    THINLY_UNROLL_ON_GPU
    for (int i = 0; i < kRunCols; ++i, from += matrix.col_stride) {
      if (i < present) run.set(i, *from);
    }
  }
  return run;
}

/// The two elements of each group that its four bits of metadata name.
template <class T>
THINLY_INLINE Elements<T, kRunCols / 2> chosen(const Elements<T, kRunCols>& run,
                                               uint32_t positions) {
  Elements<T, kRunCols / 2> kept;
  THINLY_UNROLL_ON_GPU
  for (int slot = 0; slot < kRunCols / 2; ++slot) {
    const int first = slot / 2 * 4;
    const uint32_t from_slot = positions >> (2 * slot);
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(T) == 2) {
      // A position p becomes the selector of bytes 2p and 2p + 1.
      const uint32_t selector = (from_slot & 3U) * 0x22 + (from_slot & 12U) * 0x880 + 0x1010;
      if (slot % 2 == 0)
        kept.words[slot / 2] = __byte_perm(run.words[slot], run.words[slot + 1], selector);
      continue;
    }
#endif
    const T low = from_slot % 2 != 0 ? run[first + 1] : run[first];
    const T high = from_slot % 2 != 0 ? run[first + 3] : run[first + 2];
    kept.set(slot, (from_slot & 2U) != 0 ? high : low);
  }
  return kept;
}

/// The metadata of the two largest sizes. NaN is larger than any number.
template <class T>
THINLY_INLINE uint32_t two_largest(T a, T b, T c, T d) {
  using two_four::rule::key_of;
  const two_four::rule::Key<T> keys[4] = {key_of<false>(a), key_of<false>(b), key_of<false>(c),
                                          key_of<false>(d)};
  const auto beats = [&](int i, int j) { return i < j ? keys[i] >= keys[j] : keys[i] > keys[j]; };
  const auto kept = [&](int i) {
    const bool x = beats(i, i ^ 1), y = beats(i, i ^ 2), z = beats(i, i ^ 3);
    return (x && y) || (x && z) || (y && z);
  };
  return (kept(0) ? 0U : kept(1) ? 1U : 2U) + (kept(3) ? 12U : kept(2) ? 8U : 4U);
}

/// As integers, sizes keep their order and NaN lies above Inf.
template <class T>
THINLY_INLINE void note_size(uint32_t& largest, T value) {
  const uint32_t size = bit_cast<uint32_t>(convert<float>(value)) & 0x7FFFFFFFU;
  largest = size > largest ? size : largest;
}

template <class T, bool kGated>
THINLY_INLINE void activate_run(const PassCall& call, const Place& place, uint32_t (&largest)[2]) {
  const auto pre = load_run<T>(call, 0, place);
  const auto up = kGated ? load_run<T>(call, 1, place) : pre;
  Elements<T, kRunCols> hidden;
  fused::visit_activation(call.activation, [&](auto activation) {
    THINLY_UNROLL_ON_GPU
    for (int i = 0; i < kRunCols; ++i) {
      const Wide<T> value = fused::activate<decltype(activation)::value>(widen(pre[i])).value;
      hidden.set(i, convert<T>(kGated ? value * widen(up[i]) : value));
    }
  });

  uint32_t positions = 0;
  THINLY_UNROLL_ON_GPU
  for (int i = 0; i < kRunCols; i += 4) {
    positions |= two_largest(hidden[i], hidden[i + 1], hidden[i + 2], hidden[i + 3]) << i;
  }
  *reinterpret_cast<uint16_t*>(call.metadata + place.metadata) = static_cast<uint16_t>(positions);

  const auto keep = [&](const Elements<T, kRunCols>& run, void* to) {
    const auto kept = chosen(run, positions);
    kept.store(static_cast<T*>(to) + place.values);
    return kept;
  };
  const auto kept = keep(hidden, call.outputs[0]);
  THINLY_UNROLL_ON_GPU
  for (int slot = 0; slot < kRunCols / 2; ++slot) note_size(largest[0], kept[slot]);
  if (call.arguments[0] != nullptr) keep(pre, call.arguments[0]);
  if (kGated && call.arguments[1] != nullptr) keep(up, call.arguments[1]);
}

template <class T, bool kGated>
THINLY_INLINE void deactivate_run(const PassCall& call, const Place& place,
                                  uint32_t (&largest)[2]) {
  const uint32_t positions = *reinterpret_cast<const uint16_t*>(call.metadata + place.metadata);
  Elements<T, kRunCols / 2> pre, up;
  pre.load(static_cast<const T*>(call.arguments[0]) + place.values);
  if constexpr (kGated) up.load(static_cast<const T*>(call.arguments[1]) + place.values);
  const auto grad = chosen(load_run<T>(call, 0, place), positions);

  Elements<T, kRunCols / 2> of_pre, of_up;
  fused::visit_activation(call.activation, [&](auto activation) {
    THINLY_UNROLL_ON_GPU
    for (int slot = 0; slot < kRunCols / 2; ++slot) {
      Wide<T> found[2];
      fused::Form<decltype(activation)::value, true, kGated>::apply(
          widen(grad[slot]), widen(pre[slot]), widen(up[slot]), found);
      of_pre.set(slot, convert<T>(found[0]));
      if constexpr (kGated) of_up.set(slot, convert<T>(found[1]));
    }
  });
  of_pre.store(static_cast<T*>(call.outputs[0]) + place.values);
  if constexpr (kGated) of_up.store(static_cast<T*>(call.outputs[1]) + place.values);
  THINLY_UNROLL_ON_GPU
  for (int slot = 0; slot < kRunCols / 2; ++slot) {
    note_size(largest[0], of_pre[slot]);
    if constexpr (kGated) note_size(largest[1], of_up[slot]);
  }
}

/// Calls `visitor(backward, gated)` with the call's two switches as constants.
template <class Visitor>
void visit_switches(const PassCall& call, const Visitor& visitor) {
  const auto with = [&](auto backward) {
    call.gated ? visitor(backward, std::true_type{}) : visitor(backward, std::false_type{});
  };
  call.backward ? with(std::true_type{}) : with(std::false_type{});
}

template <class T, bool kBackward, bool kGated>
THINLY_INLINE void pass_run(const PassCall& call, const Place& place, uint32_t (&largest)[2]) {
  if constexpr (kBackward) {
    deactivate_run<T, kGated>(call, place, largest);
  } else {
    activate_run<T, kGated>(call, place, largest);
  }
}

}  // namespace thinly::hidden
