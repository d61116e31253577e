// The passes over a hidden activation. As on a GPU, there is a part for each of the maxima.
#include "cpu/kernels/parallel.h"
#include "cpu/kernels/table.h"
#include "formats/hidden_rule.h"

namespace thinly::cpu::THINLY_ISA {
namespace {

using namespace hidden;

template <class T, bool kBackward, bool kGated>
void pass_part(const PassCall& call, int64_t part) {
  const auto layout = two_four::Layout::of(call.dense[0].rows, call.dense[0].cols);
  const int64_t share = ceil_div(layout.records(), fp8::kMaximaCount);
  uint32_t largest[2] = {};
  for (int64_t task = part * share; task < smaller((part + 1) * share, layout.records()); ++task) {
    for (uint32_t run = 0; run < kRecordRuns; ++run) {
      const Place place = Place::of(layout, static_cast<uint32_t>(task), run);
      pass_run<T, kBackward, kGated>(call, place, largest);
    }
  }
  for (int i = 0; i < 2; ++i) {
    if (call.maxima[i] != nullptr) call.maxima[i][part] = bit_cast<float>(largest[i]);
  }
}

}  // namespace

void hidden_pass(const Context& context, const PassCall& call) {
  const Context threads = context_for(context, 8 * call.dense[0].rows * call.dense[0].cols);
  visit(call.dense[0].dtype, [&]<class T>(T) {
    visit_switches(call, [&](auto backward, auto gated) {
      parallel(threads, fp8::kMaximaCount, [&](int64_t part) {
        pass_part<T, decltype(backward)::value, decltype(gated)::value>(call, part);
      });
    });
  });
}

void sample_packed(const Context& context, const two_four::Packed& from, const Sample& sample,
                   Workspace workspace) {
  const auto dense =
      MutableMatrixView::row_major(workspace.data(), from.dtype, from.rows, from.cols);
  two_four_unpack(context, from, dense);
  if (sample.maxima != nullptr) {
    quantise(context, dense, sample.maxima,
             {.sampled_t = sample.rounded_t, .draw = sample.draw, .sums = sample.sums}, {});
    if (sample.rounded.values != nullptr)
      quantise_packed(context, from, sample.maxima, sample.rounded);
  } else {
    two_four_sample(context, {dense, sample.draw, sample.packed_t, sample.sums, {}});
  }
}

}  // namespace thinly::cpu::THINLY_ISA
