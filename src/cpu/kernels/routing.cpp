// The passes around a grouped product. Threads share out the rows.
#include "cpu/kernels/parallel.h"
#include "cpu/kernels/table.h"
#include "formats/routing_rule.h"

namespace thinly::cpu::THINLY_ISA {
namespace {

using namespace routing;

/// Whole runs of contiguous rows vectorise.
template <class T>
struct Io {
  using W = Wide<T>;

  THINLY_INLINE static Numbers<W> load(const MatrixView& matrix, int row, int col) {
    if (matrix.col_stride != 1 || col + kRun > matrix.cols) return load_elements(matrix, row, col);
    const T* start = &at<T>(matrix, row, col);
    Numbers<W> run;
    for (int i = 0; i < kRun; ++i) run.at[i] = widen(start[i]);
    return run;
  }

  THINLY_INLINE static void store(const MutableMatrixView& matrix, int row, int col,
                                  const Numbers<W>& run) {
    if (matrix.col_stride != 1 || col + kRun > matrix.cols) {
      return store_elements(matrix, row, col, run);
    }
    T* start = &at<T>(matrix, row, col);
    for (int i = 0; i < kRun; ++i) start[i] = convert<T>(run.at[i]);
  }

  [[gnu::noinline]] static Numbers<W> load_elements(const MatrixView& matrix, int row, int col) {
    return ElementIo<T>::load(matrix, row, col);
  }

  [[gnu::noinline]] static void store_elements(const MutableMatrixView& matrix, int row, int col,
                                               const Numbers<W>& run) {
    ElementIo<T>::store(matrix, row, col, run);
  }
};

template <class T, Pass kPass>
void pass_row(const PassCall& call, int row) {
  if constexpr (kPass == Pass::kWeightsGradient) {
    write(call.of_weights, row, weight_gradient_part<Io<T>>(call, row, 0, 1));
  } else {
    for (int col = 0; col < call.cols; col += kRun) pass_run<Io<T>, kPass>(call, row, col);
  }
}

}  // namespace

void sort_pairs(const Context& /*context*/, const SortCall& call) {
  const Routes& routes = call.routes;
  const int64_t pairs = routes.tokens * routes.slots;
  auto* next = reinterpret_cast<int32_t*>(call.workspace.data());
  for (int64_t bucket = 0; bucket <= routes.experts; ++bucket) next[bucket] = 0;
  for (int pair = 0; pair < pairs; ++pair) ++next[call.bucket_of(pair)];
  int32_t end = 0;
  for (int64_t bucket = 0; bucket <= routes.experts; ++bucket) {
    const int32_t count = next[bucket];
    next[bucket] = end;
    end += count;
    if (bucket < routes.experts) routes.ends[bucket] = end;
  }
  for (int pair = 0; pair < pairs; ++pair) {
    const int bucket = call.bucket_of(pair);
    call.place(pair, bucket, next[bucket]++);
  }
}

void routing_pass(const Context& context, const PassCall& call) {
  const int64_t first = call.pass == Pass::kClear ? first_ungrouped(call) : 0;
  const int64_t rows = call.rows - first;
  visit(call.dtype, [&]<class T>(T) {
    visit_pass(call.pass, [&](auto pass) {
      parallel(context_for(context, rows * call.cols), rows, [&](int64_t row) {
        pass_row<T, decltype(pass)::value>(call, static_cast<int>(first + row));
      });
    });
  });
}

}  // namespace thinly::cpu::THINLY_ISA
