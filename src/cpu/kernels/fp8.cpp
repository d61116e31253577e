// The passes that round to FP8, into the layouts that Hopper reads.
#include "cpu/kernels/parallel.h"
#include "cpu/kernels/table.h"
#include "formats/fp8_number.h"
#include "formats/sparse_layout.h"
#include "formats/two_four_mask.h"

namespace thinly::cpu::THINLY_ISA {
namespace {

using fp8::E4m3;
using fp8::Scaling;
using two_four::kRecordSide;

/// A task is 64 rows by 128 columns, so that a transposed matrix is read in whole lines too.
void round_matrix(const Context& context, const MatrixView& matrix, const Scaling scaling,
                  const fp8::Matrix& to) {
  if (to.data == nullptr) return;
  if (to.scale != nullptr) *to.scale = scaling.scale;
  constexpr int kCols = fp8::kRecordCols;
  const int64_t stride = fp8::row_bytes(to.cols);
  const int64_t across = stride / kCols;
  parallel(context, ceil_div(to.rows, kRecordSide) * across, [&](int64_t task) {
    const int64_t left = task % across * kCols;
    const int64_t cols = smaller(to.cols - left, kCols);
    const int64_t top = task / across * kRecordSide;
    float wide[kCols] = {};
    for (int64_t row = top; row < smaller(top + kRecordSide, to.rows); ++row) {
      visit(matrix.dtype, [&]<class T>(T) {
        const T* from = &at<T>(matrix, row, left);
        for (int64_t i = 0; i < cols; ++i) wide[i] = convert<float>(from[i * matrix.col_stride]);
      });
      E4m3* bytes = static_cast<E4m3*>(to.data) + row * stride + left;
      for (int i = 0; i < kCols; ++i) bytes[i] = scaling.round(wide[i]);
    }
  });
}

void round_each_row(const Context& context, const MatrixView& matrix, const fp8::Matrix& to) {
  const int64_t stride = fp8::row_bytes(to.cols);
  visit(matrix.dtype, [&]<class T>(T) {
    parallel(context_for(context, to.rows * to.cols), to.rows, [&](int64_t row) {
      const auto element = [&](int64_t col) { return convert<float>(at<T>(matrix, row, col)); };
      uint32_t largest = 0;
      for (int64_t col = 0; col < to.cols; ++col) largest = fp8::larger_size(largest, element(col));
      const Scaling scaling = Scaling::of_row(largest);
      to.scale[row] = scaling.scale;
      E4m3* bytes = static_cast<E4m3*>(to.data) + row * stride;
      for (int64_t col = 0; col < to.cols; ++col) bytes[col] = scaling.round(element(col));
      __builtin_memset(bytes + to.cols, 0, stride - to.cols);
    });
  });
}

/// The row of a 16-bit record to which a value belongs.
constexpr int row_of_value(int index) { return index / 256 * 8 + index / 8 % 8; }

/// Writes the scales of a slab's rows, and gives their multipliers.
void scale_rows(const two_four::Packed& from, int64_t slab, float* scales,
                float (&multipliers)[kRecordSide]) {
  const auto layout = two_four::Layout::of(from.rows, from.cols);
  uint32_t largest[kRecordSide] = {};
  visit(from.dtype, [&]<class T>(T) {
    for (int64_t step = 0; step < layout.steps; ++step) {
      const T* values =
          static_cast<const T*>(from.values) + layout.record(slab, step) * two_four::kRecordValues;
      for (int i = 0; i < two_four::kRecordValues; ++i) {
        uint32_t& of_row = largest[row_of_value(i)];
        of_row = fp8::larger_size(of_row, convert<float>(values[i]));
      }
    }
  });
  for (int row = 0; row < kRecordSide; ++row) {
    const Scaling scaling = Scaling::of_row(largest[row]);
    multipliers[row] = scaling.multiplier;
    if (slab * kRecordSide + row < from.rows) scales[slab * kRecordSide + row] = scaling.scale;
  }
}

/// Two records make one in FP8, and the last may lack its second.
void round_record(const two_four::Packed& from, int64_t slab, int64_t step,
                  const float (&multipliers)[kRecordSide], const fp8::Packed& to) {
  using namespace two_four;
  const Layout wide = Layout::of(from.rows, from.cols);
  E4m3 bytes[kRecordValues] = {};
  uint8_t positions[kRecordMetadataBytes];
  __builtin_memset(positions, static_cast<uint8_t>(metadata_of(0)), sizeof(positions));
  if (step < wide.steps) {
    const int64_t record = wide.record(slab, step);
    float scaled[kRecordValues];
    visit(from.dtype, [&]<class T>(T) {
      const T* values = static_cast<const T*>(from.values) + record * kRecordValues;
      for (int first = 0; first < kRecordValues; first += 8) {
        const float multiplier = multipliers[row_of_value(first)];
        for (int i = first; i < first + 8; ++i) scaled[i] = convert<float>(values[i]) * multiplier;
      }
    });
    for (int i = 0; i < kRecordValues; ++i) bytes[i] = fp8::round_to_e4m3(scaled[i]);
    __builtin_memcpy(positions,
                     static_cast<const uint8_t*>(from.metadata) + record * kRecordMetadataBytes,
                     sizeof(positions));
  }
  const int64_t index = fp8::layout_of(to.rows, to.cols).record(slab, step / 2);
  E4m3* values = static_cast<E4m3*>(to.values) + index * fp8::kRecordValueBytes;
  uint8_t* metadata = static_cast<uint8_t*>(to.metadata) + index * fp8::kRecordMetadataBytes;
  const int first = step % 2 == 0 ? 0 : kRecordSide;
  for (int row = 0; row < kRecordSide; ++row) {
    for (int col = 0; col < kRecordSide; col += 16) {
      __builtin_memcpy(values + fp8::value_index(row, first + col), bytes + value_index(row, col),
                       8);
      __builtin_memcpy(metadata + fp8::metadata_index(row, first + col),
                       positions + metadata_index(row, col), 2);
    }
  }
}

constexpr int kWordSlots = sparse::kWordCols / 2;

/// The slots of a row's 64 columns from `col`, with zeros in those that are spare or past its end.
void load_slots(const sparse::Pattern& pattern, const VectorView& values, int64_t row, int64_t col,
                float (&slots)[kWordSlots]) {
  const int64_t first = row * sparse::two_four_row_slots(pattern.cols) + col / 2;
  const uint64_t word = word_at(pattern, row, col);
  visit(values.dtype, [&]<class T>(T) {
    const T* from = static_cast<const T*>(values.data) + first;
    if (__builtin_popcountll(word) == kWordSlots && col + sparse::kWordCols <= pattern.cols) {
      for (int i = 0; i < kWordSlots; ++i) slots[i] = convert<float>(from[i]);
      return;
    }
    for (int i = 0; i < kWordSlots; ++i) {
      const bool filled = sparse::column_of_slot(word >> i / 2 * 4 & 15U, i % 2 != 0) >= 0;
      slots[i] = filled ? convert<float>(from[i]) : 0;
    }
  });
}

}  // namespace

void find_maxima(const Context& context, const VectorView& elements, float* maxima) {
  const int64_t share = round_up(ceil_div(elements.size, fp8::kMaximaCount), 64);
  visit(elements.dtype, [&]<class T>(T) {
    parallel(context_for(context, elements.size / 4), fp8::kMaximaCount, [&](int64_t part) {
      const T* from = static_cast<const T*>(elements.data);
      const int64_t end = smaller((part + 1) * share, elements.size);
      uint32_t largest = 0;
      for (int64_t i = part * share; i < end; ++i)
        largest = fp8::larger_size(largest, convert<float>(from[i]));
      maxima[part] = bit_cast<float>(largest);
    });
  });
}

/// Here it reads everything, so that the guess is never exceeded.
void guess_maxima(const Context& context, const VectorView& elements, float* room) {
  float* of_first = room + fp8::kMaximaCount;
  find_maxima(context, elements, room);
  find_maxima(context, {elements.data, elements.dtype, elements.size / fp8::kGuessParts}, of_first);
  for (int i = 0; i < fp8::kMaximaCount; ++i) {
    room[i] =
        bit_cast<float>(fp8::larger_size(fp8::size_bits(room[i]), fp8::guess_from(of_first[i])));
    of_first[i] = 0;
  }
}

void quantise(const Context& context, const MatrixView& matrix, fp8::Maxima maxima,
              const fp8::Outputs& outputs, Workspace workspace) {
  if (outputs.plain.each_row) return round_each_row(context, matrix, outputs.plain);
  const Scaling scaling = Scaling::of_matrix(maxima.values);
  round_matrix(context, matrix, scaling, outputs.plain);
  round_matrix(context, matrix.t(), scaling, outputs.transpose);
  if (outputs.sampled_t.values != nullptr) sample_in_fp8(context, matrix, maxima.values, outputs);
  if (outputs.sums.data != nullptr) column_sums(context, matrix, outputs.sums, workspace);
}

void quantise_packed(const Context& context, const two_four::Packed& from, const float* maxima,
                     const fp8::Packed& to) {
  const two_four::Layout layout = fp8::layout_of(to.rows, to.cols);
  const Scaling whole = to.each_row ? Scaling{} : Scaling::of_matrix(maxima);
  if (!to.each_row) *to.scale = whole.scale;
  parallel(context, layout.slabs, [&](int64_t slab) {
    float multipliers[kRecordSide];
    for (float& multiplier : multipliers) multiplier = whole.multiplier;
    if (to.each_row) scale_rows(from, slab, to.scale, multipliers);
    for (int64_t step = 0; step < 2 * layout.steps; ++step) {
      round_record(from, slab, step, multipliers, to);
    }
  });
}

void tile_in_fp8(const Context& context, const fp8::TileCall& call) {
  const DType dtype = call.matrix.dtype;
  std::byte* room = call.workspace.data();
  const auto wide_like = [&](const fp8::Packed& to) -> two_four::MutablePacked {
    if (to.values == nullptr) return {};
    std::byte* values = room;
    std::byte* metadata = values + two_four::values_bytes(to.rows, to.cols, dtype);
    room = metadata + two_four::metadata_bytes(to.rows, to.cols);
    return {values, metadata, dtype, to.rows, to.cols};
  };
  const auto& [packed, packed_t, tile_mask] = call.outputs;
  const two_four::Outputs wide = {wide_like(packed), wide_like(packed_t), {}, tile_mask};
  two_four_tile(context, {call.matrix, call.algorithm, call.given, dtype, wide});
  if (packed.values != nullptr) quantise_packed(context, wide.packed, call.maxima.values, packed);
  if (packed_t.values != nullptr)
    quantise_packed(context, wide.packed_t, call.maxima.values, packed_t);
}

void quantise_rows(const Context& context, const sparse::Pattern& pattern, const VectorView& values,
                   void* quantised, float* scales) {
  const int64_t row_slots = sparse::two_four_row_slots(pattern.cols);
  parallel(context_for(context, pattern.slots), pattern.rows, [&](int64_t row) {
    float slots[kWordSlots];
    uint32_t largest = 0;
    for (int64_t col = 0; col < pattern.cols; col += sparse::kWordCols) {
      load_slots(pattern, values, row, col, slots);
      for (const float slot : slots) largest = fp8::larger_size(largest, slot);
    }
    const Scaling scaling = Scaling::of_row(largest);
    scales[row] = scaling.scale;
    for (int64_t col = 0; col < pattern.cols; col += sparse::kWordCols) {
      load_slots(pattern, values, row, col, slots);
      E4m3* to = static_cast<E4m3*>(quantised) + row * row_slots + col / 2;
      const int64_t count = smaller(row_slots - col / 2, kWordSlots);
      for (int64_t i = 0; i < count; ++i) to[i] = scaling.round(slots[i]);
    }
  });
}

}  // namespace thinly::cpu::THINLY_ISA
