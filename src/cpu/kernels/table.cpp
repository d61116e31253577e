#include "cpu/kernels/table.h"

#include "cpu/backend.h"

namespace thinly::cpu::THINLY_ISA {
namespace {

using sparse::Format;

auto linear_kernel(const sparse::LinearCall& call) {
  if (call.plan.kernel == sparse::Kernel::kCpuGroups) return grouped_linear;
  if (call.plan.kernel == sparse::Kernel::kCpuFewTokens) return few_tokens_linear;
  if (call.pattern.format == Format::kTwoFour || call.encoding != sparse::Encoding::kPlain)
    return records_linear;
  if (call.pattern.format == Format::kPacked) return packed_linear;
  if (call.pattern.format == Format::kBlock) return block_linear;
  return call.x.rows == 1 && call.pattern.sources == nullptr ? csr_token : csr_linear;
}

void linear(const Context& context, const sparse::LinearCall& call) {
  if (call.y.rows > 0) linear_kernel(call)(context, call);
  if (call.epilogue != nullptr) apply_epilogue(context, *call.epilogue);
}

void sampled(const Context& context, const sparse::SampledCall& call) {
  (call.pattern.format == Format::kBlock ? block_sampled : csr_sampled)(context, call);
}

}  // namespace

const Kernels kKernels = {.linear = linear,
                          .sampled = sampled,
                          .convert = sparse_convert,
                          .column_sums = column_sums,
                          .tile = two_four_tile,
                          .tile_stack = tile_stack,
                          .add_pruned = add_pruned,
                          .unpack = two_four_unpack,
                          .sample = two_four_sample,
                          .find_maxima = find_maxima,
                          .guess_maxima = guess_maxima,
                          .quantise = quantise,
                          .tile_in_fp8 = tile_in_fp8,
                          .quantise_packed = quantise_packed,
                          .hidden_pass = hidden_pass,
                          .sample_packed = sample_packed,
                          .sort_pairs = sort_pairs,
                          .routing_pass = routing_pass,
                          .quantise_rows = quantise_rows,
                          .count_rows = count_rows};

}  // namespace thinly::cpu::THINLY_ISA
