// The CUDA 2:4 kernels.
#pragma once

#include "core/kernels.h"
#include "plan/variants.h"

namespace thinly::cuda::two_four {

using namespace thinly::two_four;

void rows_linear(const Context& context, const Task& task, const LinearCall& call);
void in_place_linear(const Context& context, const Task& task, const LinearCall& call);
void portable_fp8_linear(const Context& context, const Task& task, const LinearCall& call);
void portable_groups_linear(const Context& context, const Task& task, const LinearCall& call);
void few_tokens_linear(const Context& context, const Task& task, const LinearCall& call);
void packing_linear(const Context& context, const Task& task, const LinearCall& call);
void packed_linear(const Context& context, const Task& task, const LinearCall& call);

/// It may have no tokens.
void fused_linear(const Context& context, const LinearCall& call);

void expand_or_gather(const Context& context, const ConvertCall& call);

/// Packs a 16-bit kTwoFour matrix, flipped or not.
void pack(const Context& context, const Pattern& pattern, const VectorView& values,
          const MutablePacked& packed);

void tile(const Context& context, const TileCall& call);
void tile_stack(const Context& context, const StackCall& call);
void add_pruned(const Context& context, const DecayCall& call);
void unpack(const Context& context, const Packed& packed, const MutableMatrixView& dense);
/// `x` must be row-major.
void portable_linear(const Context& context, const MatrixView& x, const Packed& w,
                     const VectorView& bias, const MutableMatrixView& y);
void sample(const Context& context, const SampleCall& call);

void find_maxima(const Context& context, const VectorView& elements, float* maxima);
void guess_maxima(const Context& context, const VectorView& elements, float* room);
void quantise(const Context& context, const MatrixView& matrix, fp8::Maxima maxima,
              const fp8::Outputs& outputs, Workspace workspace);
void tile_in_fp8(const Context& context, const fp8::TileCall& call);
void quantise_packed(const Context& context, const Packed& from, const float* maxima,
                     const fp8::Packed& to);

void hidden_pass(const Context& context, const hidden::PassCall& call);
void sample_packed(const Context& context, const Packed& from, const hidden::Sample& sample,
                   Workspace workspace);
void sample_packed_in_fp8(const Context& context, const Packed& from, const hidden::Sample& sample,
                          Workspace workspace);

}  // namespace thinly::cuda::two_four
