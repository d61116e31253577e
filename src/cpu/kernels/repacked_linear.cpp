// Sparse times dense on a fixed 2:4 pattern: its values are laid out as records on each call, and
// the 2:4 product does the rest. A task packs one slab.
#include "cpu/kernels/parallel.h"
#include "cpu/kernels/sparse.h"
#include "cpu/kernels/two_four.h"
#include "cpu/sparse_plan.h"
#include "formats/block_mask.h"

namespace thinly::cpu::THINLY_ISA {
namespace {

using namespace two_four;

/// Packs one row of a record. `available` slots lie at `from`.
template <class Bits>
void pack_row(uint64_t word, const Bits* from, int64_t available, int row, Bits* values,
              uint8_t* metadata) {
  constexpr uint64_t kLow = 0x1111111111111111U;
  constexpr int kSlots = kRecordSide / 2;
  const auto any_in_group = [](uint64_t bits) {
    return (bits | bits >> 1 | bits >> 2 | bits >> 3) & kLow;
  };
  const uint64_t second = sparse::in_second_slot(word);
  // Bit 2 * slot is set where the slot is filled.
  const uint64_t filled = any_in_group(word & ~second) | any_in_group(second) << 2;
  Bits slots[kSlots];
  if (available >= kSlots) {
    const auto low = static_cast<uint32_t>(filled);
    const auto high = static_cast<uint32_t>(filled >> 32);
    for (int i = 0; i < kSlots / 2; ++i) {
      slots[i] = from[i] & -static_cast<Bits>(low >> (2 * i) & 1U);
      slots[i + kSlots / 2] = from[i + kSlots / 2] & -static_cast<Bits>(high >> (2 * i) & 1U);
    }
  } else {
    for (int i = 0; i < kSlots; ++i) slots[i] = (filled >> (2 * i) & 1U) != 0 ? from[i] : 0;
  }
  const uint64_t positions = metadata_of(word);
  THINLY_UNROLL
  for (int col = 0; col < kRecordSide; col += 16) {
    const auto four_groups = static_cast<uint16_t>(positions >> col);
    __builtin_memcpy(values + value_index(row, col), slots + col / 2, 8 * sizeof(Bits));
    __builtin_memcpy(metadata + metadata_index(row, col), &four_groups, sizeof(four_groups));
  }
}

template <class Bits>
void pack(const Context& context, const sparse::LinearCall& call, const MutablePacked& packed) {
  const sparse::Pattern pattern = call.pattern;
  const Layout layout = Layout::of(pattern.rows, pattern.cols);
  const int64_t row_slots = sparse::two_four_row_slots(pattern.cols);
  parallel(context, layout.slabs, [&](int64_t slab) {
    for (int r = 0; r < kRecordSide; ++r) {
      const int64_t row = slab * kRecordSide + r;
      const bool present = row < pattern.rows;
      const Bits* from =
          static_cast<const Bits*>(call.values.data) + (present ? row : 0) * row_slots;
      for (int64_t step = 0; step < layout.steps; ++step) {
        const int64_t col = step * kRecordSide;
        const int64_t record = layout.record(slab, step);
        pack_row(present ? word_at(pattern, row, col) : 0, from + col / 2, row_slots - col / 2, r,
                 static_cast<Bits*>(packed.values) + record * kRecordValues,
                 static_cast<uint8_t*>(packed.metadata) + record * kRecordMetadataBytes);
      }
    }
  });
}

}  // namespace

void repacked_linear(const Context& context, const sparse::LinearCall& call) {
  const sparse::Pattern& pattern = call.pattern;
  const DType dtype = call.values.dtype;
  const int64_t records = Layout::of(pattern.rows, pattern.cols).records();
  std::byte* room = call.workspace.data();
  const MutablePacked packed = {room, room + records * kRecordValues * size_of(dtype), dtype,
                                pattern.rows, pattern.cols};
  const int64_t size = size_of(dtype);
  (size == 2 ? pack<uint16_t> : size == 4 ? pack<uint32_t> : pack<uint64_t>)(context, call, packed);

  LinearCall product = {};
  product.x = call.x;
  product.w = packed;
  product.bias = call.bias;
  product.y = call.y;
  product.workspace = call.workspace.subspan(repacked_bytes(pattern, dtype));
  two_four_linear(context, product);
}

}  // namespace thinly::cpu::THINLY_ISA
