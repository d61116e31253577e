// MVUE sampling. A task is one record of the packed transpose: 64 features by 64 tokens.
#include "cpu/kernels/dense.h"
#include "cpu/kernels/parallel.h"
#include "cpu/kernels/two_four.h"
#include "formats/mvue_rule.h"
#include "formats/number.h"
#include "formats/two_four_layout.h"

namespace thinly::cpu::THINLY_ISA {
namespace {

using namespace two_four;

/// Eight tokens of a record's features. Each loop runs along the features, so that it vectorises.
template <class T>
void sample_eight(const SampleCall& call, int64_t token, int64_t feature, T* values,
                  uint8_t* metadata) {
  using W = Wide<T>;
  const MatrixView& grad = call.grad;
  W x[8][kRecordSide] = {};
  for (int t = 0; t < smaller(grad.rows - token, 8); ++t) {
    const int64_t count = smaller(grad.cols - feature, kRecordSide);
    for (int f = 0; f < count; ++f) x[t][f] = widen(at<T>(grad, token + t, feature + f));
  }
  uint32_t random[2][kRecordSide];
  for (int f = 0; f < kRecordSide; f += 2) {
    const auto drawn = mvue::random_words(*call.draw.seed, call.draw.stream, token, feature + f);
    for (int i = 0; i < 4; ++i) random[i % 2][f + i / 2] = drawn.words[i];
  }

  W kept[4][kRecordSide];
  uint32_t positions[2][kRecordSide];
  for (int g = 0; g < 2; ++g) {
    for (int f = 0; f < kRecordSide; ++f) {
      const W group[4] = {x[4 * g][f], x[4 * g + 1][f], x[4 * g + 2][f], x[4 * g + 3][f]};
      const mvue::Kept<W> sample = mvue::sample_group(group, random[g][f]);
      kept[2 * g][f] = sample.values[0];
      kept[2 * g + 1][f] = sample.values[1];
      positions[g][f] = sample.metadata;
    }
  }

  const auto col = static_cast<int>(token % kRecordSide);
  for (int f = 0; f < kRecordSide; ++f) {
    for (int i = 0; i < 4; ++i) values[value_index(f, col) + i] = convert<T>(kept[i][f]);
    metadata[metadata_index(f, col)] = static_cast<uint8_t>(positions[0][f] + 16 * positions[1][f]);
  }
}

}  // namespace

void two_four_sample(const Context& context, const SampleCall& call) {
  const Layout layout = Layout::of(call.grad.cols, call.grad.rows);
  visit(call.grad.dtype, [&]<class T>(T) {
    parallel(context, layout.records(), [&](int64_t record) {
      T* values = static_cast<T*>(call.packed_t.values) + record * kRecordValues;
      auto* metadata =
          static_cast<uint8_t*>(call.packed_t.metadata) + record * kRecordMetadataBytes;
      for (int col = 0; col < kRecordSide; col += 8) {
        sample_eight(call, record / layout.slabs * kRecordSide + col,
                     record % layout.slabs * kRecordSide, values, metadata);
      }
    });
  });
  if (call.sums.data != nullptr) column_sums(context, call.grad, call.sums, call.workspace);
}

}  // namespace thinly::cpu::THINLY_ISA
