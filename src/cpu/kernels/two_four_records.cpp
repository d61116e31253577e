// Sparse times dense on a 2:4 matrix that is fixed, or in FP8. A task is one slab of 64 rows by a
// few panels. It lays out one record at a time in L1, and applies it to each panel, so no packed or
// widened copy is ever whole.
#include "cpu/kernels/lanes.h"
#include "cpu/kernels/operands.h"
#include "cpu/kernels/table.h"
#include "cpu/kernels/two_four_record.h"
#include "formats/two_four_mask.h"

namespace thinly::cpu::THINLY_ISA {
namespace {

using namespace two_four;
using sparse::Encoding;

constexpr int kRowSlots = kRecordSide / 2;

template <class W>
struct Record {
  alignas(64) W values[kRecordValues];
  alignas(64) uint8_t metadata[kRecordMetadataBytes];
};

/// Lays out one row from its bits and its slots. Spare slots may hold anything, and become zero.
template <class T, class W>
THINLY_INLINE void pack_row(uint64_t word, const T* from, int row, Record<W>& record) {
  constexpr uint64_t kLow = 0x1111111111111111U;
  const auto any_in_group = [](uint64_t bits) {
    return (bits | bits >> 1 | bits >> 2 | bits >> 3) & kLow;
  };
  const uint64_t second = sparse::in_second_slot(word);
  // Bit 2 * slot is set where the slot is filled.
  const uint64_t filled = any_in_group(word & ~second) | any_in_group(second) << 2;
  W slots[kRowSlots];
  THINLY_UNROLL
  for (int i = 0; i < kRowSlots; i += kLanes<W>) {
    store_rounded(slots + i, keep_lanes<W, 2>(load_widened<T, W>(from + i), filled >> (2 * i)));
  }
  const uint64_t positions = metadata_of(word);
  THINLY_UNROLL
  for (int col = 0; col < kRecordSide; col += 16) {
    const auto groups = static_cast<uint16_t>(positions >> col);
    __builtin_memcpy(record.values + value_index(row, 0) + value_index(0, col), slots + col / 2,
                     8 * sizeof(W));
    __builtin_memcpy(record.metadata + metadata_index(row, 0) + metadata_index(0, col), &groups,
                     sizeof(groups));
  }
}

/// Widens one half of a packed FP8 record.
template <class W>
void widen_record(const sparse::LinearCall& call, int64_t top, int64_t left, Record<W>& record) {
  const int64_t index = fp8::layout_of(call.pattern.rows, call.pattern.cols)
                            .record(top / kRecordSide, left / fp8::kRecordCols);
  const auto* values =
      static_cast<const fp8::E4m3*>(call.values.data) + index * fp8::kRecordValueBytes;
  const auto* metadata =
      static_cast<const uint8_t*>(call.pattern.metadata) + index * fp8::kRecordMetadataBytes;
  const auto first = static_cast<int>(left % fp8::kRecordCols);
  // Bytes are moved first, so that one long loop widens them.
  fp8::E4m3 bytes[kRecordValues];
  for (int row = 0; row < kRecordSide; ++row) {
    for (int col = 0; col < kRecordSide; col += 16) {
      __builtin_memcpy(bytes + value_index(row, col), values + fp8::value_index(row, first + col),
                       8);
      __builtin_memcpy(record.metadata + metadata_index(row, col),
                       metadata + fp8::metadata_index(row, first + col), 2);
    }
  }
  for (int i = 0; i < kRecordValues; ++i) record.values[i] = widen(bytes[i]);
}

template <class W>
void pack_record(const sparse::LinearCall& call, int64_t top, int64_t left, Record<W>& record) {
  if (call.encoding == Encoding::kFp8) return widen_record(call, top, left, record);
  const sparse::Pattern pattern = call.pattern;
  const int64_t row_slots = sparse::two_four_row_slots(pattern.cols);
  const auto pack_rows = [&]<class T>(T) {
    for (int r = 0; r < kRecordSide; ++r) {
      const int64_t row = smaller(top + r, pattern.rows - 1);
      const int64_t slot = row * row_slots + left / 2;
      const T* from = static_cast<const T*>(call.values.data) + slot;
      T padded[kRowSlots];
      if (slot + kRowSlots > pattern.slots) [[unlikely]] {
        for (int i = 0; i < kRowSlots; ++i) padded[i] = slot + i < pattern.slots ? from[i] : T{};
        from = padded;
      } else {
        // The rows are too many streams for the hardware to follow.
        __builtin_prefetch(from + kRowSlots, 0, 2);
        __builtin_prefetch(from + 3 * kRowSlots / 2, 0, 2);
      }
      pack_row(word_at(pattern, row, left), from, r, record);
    }
  };
  call.encoding == Encoding::kPlain ? visit_narrow<W>(call.values.dtype, pack_rows)
                                    : pack_rows(fp8::E4m3{});
}

/// Rounds each token of a panel to FP8, in place.
template <class W, int kVectors>
void round_tokens(Line<W, kVectors>* panel, int64_t features, Line<W, kVectors>& scales) {
  constexpr int kTokens = Line<W, kVectors>::kTokens;
  W* lines = reinterpret_cast<W*>(panel);
  uint32_t largest[kTokens] = {};
  for (int64_t i = 0; i < features * kTokens; i += kTokens) {
    for (int t = 0; t < kTokens; ++t)
      largest[t] = fp8::larger_size(largest[t], static_cast<float>(lines[i + t]));
  }
  float multipliers[kTokens];
  for (int t = 0; t < kTokens; ++t) {
    const auto scaling = fp8::Scaling::of_row(largest[t]);
    multipliers[t] = scaling.multiplier;
    reinterpret_cast<W*>(&scales)[t] = scaling.scale;
  }
  for (int64_t i = 0; i < features * kTokens; i += kTokens) {
    for (int t = 0; t < kTokens; ++t) {
      lines[i + t] = widen(fp8::round_to_e4m3(static_cast<float>(lines[i + t]) * multipliers[t]));
    }
  }
}

/// Turns a slab's sums of FP8 numbers into results, for the tokens from `token` on. `found` has
/// their scales under kFp8Rows, and is null otherwise.
template <class W, int kVectors>
void scale_sums(const sparse::LinearCall& call, int64_t top, int64_t token,
                const Line<W, kVectors>* found, Line<W, kVectors>* sums) {
  // Empty operands have no scales.
  const bool has_scales = found != nullptr || call.pattern.cols > 0;
  Line<W, kVectors> tokens = found != nullptr ? *found : Line<W, kVectors>{};
  for (int t = 0; found == nullptr && has_scales && t < tokens.kTokens; ++t) {
    const int64_t place = call.x_each_row ? smaller(token + t, call.x.rows - 1) : 0;
    reinterpret_cast<W*>(&tokens)[t] = call.x_scale[place];
  }
  const bool by_rows = found != nullptr || call.w_each_row;
  for (int64_t r = 0; r < smaller(call.pattern.rows - top, kRecordSide); ++r) {
    const W scale = has_scales ? call.scales[by_rows ? top + r : 0] : 0;
    const W bias = bias_at<W>(call.bias, top + r);
    for (int v = 0; v < kVectors; ++v) {
      sums[r].vectors[v] = sums[r].vectors[v] * tokens.vectors[v] * scale + bias;
    }
  }
}

template <class W, int kVectors>
void multiply(const Context& context, const sparse::LinearCall& call, const Rounds& rounds) {
  using L = Line<W, kVectors>;
  const bool plain = call.encoding == Encoding::kPlain;
  const int64_t slabs = ceil_div(call.pattern.rows, kRecordSide);
  const int64_t features = round_up(call.pattern.cols, kRecordSide);
  for (int64_t token = 0; token < call.x.rows; token += rounds.tokens) {
    const MutableMatrixView y = rows_of(call.y, token, rounds.tokens);
    const L* x = Panels<W, kVectors>::pack(context, rows_of(call.x, token, rounds.tokens), features,
                                           call.workspace.data());
    const int64_t panels = ceil_div(y.rows, L::kTokens);
    L* scales = reinterpret_cast<L*>(call.workspace.data() + rounds.bytes(features));
    if (call.encoding == Encoding::kFp8Rows) {
      parallel(context, panels, [&](int64_t panel) {
        round_tokens(const_cast<L*>(x) + panel * features, features, scales[panel]);
      });
    }
    // Slabs are outermost, because every slab has the same work but the last panels may be few.
    const int64_t groups = ceil_div(panels, kRecordPanels);
    parallel(context, slabs * groups, [&](int64_t task) {
      const int64_t top = task / groups * kRecordSide;
      const int64_t first = task % groups * kRecordPanels;
      const int64_t count = smaller(panels - first, kRecordPanels);
      Record<W> record;
      L sums[kRecordPanels][kRecordSide];
      for (int i = 0; i < count; ++i)
        start_lines(plain ? call.bias : VectorView{}, top, kRecordSide, sums[i]);
      for (int64_t left = 0; left < features; left += kRecordSide) {
        pack_record(call, top, left, record);
        for (int i = 0; i < count; ++i) {
          add_record(record.values, record.metadata, x + (first + i) * features + left, sums[i]);
        }
      }
      for (int i = 0; i < count; ++i) {
        if (!plain)
          scale_sums(call, top, token + (first + i) * L::kTokens,
                     call.encoding == Encoding::kFp8 ? nullptr : scales + first + i, sums[i]);
        Panels<W, kVectors>::store(sums[i], kRecordSide, y, (first + i) * L::kTokens, top);
      }
    });
  }
}

}  // namespace

void records_linear(const Context& any_context, const sparse::LinearCall& call) {
  const Context context = context_for(any_context, call.pattern, call.x.rows);
  const Rounds rounds = room_of(call).rounds;
  visit_line<kLongLineVectors>(call.y.dtype, rounds,
                               [&]<class W, int kVectors>(const Line<W, kVectors>&) {
                                 multiply<W, kVectors>(context, call, rounds);
                               });
}

}  // namespace thinly::cpu::THINLY_ISA
