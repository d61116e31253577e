#include "cpu/kernels/operands.h"

namespace thinly::cpu::THINLY_ISA {
namespace {

constexpr int64_t kTaskValues = 4096;

template <class Task>
void over_values(const Context& context, int64_t count, const Task& task) {
  parallel_ranges(context, ceil_div(count, kTaskValues), [&](int64_t begin, int64_t end) {
    task(begin * kTaskValues, smaller(end * kTaskValues, count));
  });
}

/// How wide values map to stored ones.
struct Mapping {
  int64_t count;
  const int32_t* sources;
  bool in_place;

  static Mapping of(const sparse::Pattern& pattern, DType dtype) {
    const bool in_place = wide_values_bytes(pattern, dtype, pattern.sources != nullptr) == 0;
    if (pattern.format == sparse::Format::kBlock) return {pattern.slots, nullptr, in_place};
    return {pattern.kept, pattern.sources, in_place};
  }
};

}  // namespace

template <class W, int kVectors>
const Line<W, kVectors>* Panels<W, kVectors>::pack(const Context& context, const MatrixView& x,
                                                   int64_t features, std::byte* room) {
  visit_narrow<W>(x.dtype, [&]<class T>(T) {
    pack_panels<T, kVectors>(context, x, features, {room, size_t{0}});
  });
  return reinterpret_cast<const Line<W, kVectors>*>(room);
}

template <class W, int kVectors>
void Panels<W, kVectors>::store(const Line<W, kVectors>* lines, int64_t count,
                                const MutableMatrixView& y, int64_t token, int64_t feature) {
  visit_narrow<W>(y.dtype, [&]<class T>(T) { store_lines<T>(lines, count, y, token, feature); });
}

template <class W>
const W* WideValues<W>::read(const Context& context, const sparse::LinearCall& call) {
  const Mapping mapping = Mapping::of(call.pattern, call.values.dtype);
  if (mapping.in_place) return static_cast<const W*>(call.values.data);
  W* wide = reinterpret_cast<W*>(call.workspace.data());
  visit_narrow<W>(call.values.dtype, [&]<class T>(T) {
    const T* stored = static_cast<const T*>(call.values.data);
    over_values(context, mapping.count, [&](int64_t begin, int64_t end) {
      if (mapping.sources == nullptr) {
        for (int64_t i = begin; i < end; ++i) wide[i] = widen(stored[i]);
      } else {
        for (int64_t i = begin; i < end; ++i) wide[i] = widen(stored[mapping.sources[i]]);
      }
    });
  });
  return wide;
}

template <class W>
W* WideValues<W>::start(const Context& context, const sparse::SampledCall& call) {
  const Mapping mapping = Mapping::of(call.pattern, call.values.dtype);
  if (mapping.count < call.values.size) {
    __builtin_memset(call.values.data, 0, call.values.size * size_of(call.values.dtype));
  }
  W* sums = static_cast<W*>(mapping.in_place ? call.values.data : call.workspace.data());
  over_values(context, mapping.count, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) sums[i] = 0;
  });
  return sums;
}

template <class W>
void WideValues<W>::finish(const Context& context, const sparse::SampledCall& call, const W* sums) {
  const Mapping mapping = Mapping::of(call.pattern, call.values.dtype);
  if (mapping.in_place) return;
  visit_narrow<W>(call.values.dtype, [&]<class T>(T) {
    T* stored = static_cast<T*>(call.values.data);
    over_values(context, mapping.count, [&](int64_t begin, int64_t end) {
      if (mapping.sources == nullptr) {
        for (int64_t i = begin; i < end; ++i) stored[i] = convert<T>(sums[i]);
      } else {
        for (int64_t i = begin; i < end; ++i) stored[mapping.sources[i]] = convert<T>(sums[i]);
      }
    });
  });
}

template struct Panels<float, 1>;
template struct Panels<float, kLineVectors>;
template struct Panels<double, 1>;
template struct Panels<double, kLineVectors>;
template struct WideValues<float>;
template struct WideValues<double>;

}  // namespace thinly::cpu::THINLY_ISA
