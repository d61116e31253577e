// This instruction set's kernels.
#pragma once

#include "core/kernels.h"

namespace thinly::cpu::THINLY_ISA {

void csr_linear(const Context& context, const sparse::LinearCall& call);
void csr_token(const Context& context, const sparse::LinearCall& call);
void block_linear(const Context& context, const sparse::LinearCall& call);
void few_tokens_linear(const Context& context, const sparse::LinearCall& call);
void packed_linear(const Context& context, const sparse::LinearCall& call);
void records_linear(const Context& context, const sparse::LinearCall& call);
void grouped_linear(const Context& context, const sparse::LinearCall& call);

/// Works in place on a product that lies in the epilogue's result.
void apply_epilogue(const Context& context, const fused::Epilogue& epilogue);

void csr_sampled(const Context& context, const sparse::SampledCall& call);
void block_sampled(const Context& context, const sparse::SampledCall& call);

void count_rows(const Context& context, const sparse::Pattern& pattern, int64_t* row_offsets);
void sparse_convert(const Context& context, const sparse::ConvertCall& call);
void column_sums(const Context& context, const MatrixView& matrix, const MutableVectorView& sums,
                 Workspace workspace);

void two_four_tile(const Context& context, const two_four::TileCall& call);
void tile_stack(const Context& context, const two_four::StackCall& call);
void add_pruned(const Context& context, const two_four::DecayCall& call);
void two_four_unpack(const Context& context, const two_four::Packed& packed,
                     const MutableMatrixView& dense);
void two_four_sample(const Context& context, const two_four::SampleCall& call);
void sample_in_fp8(const Context& context, const MatrixView& grad, const float* maxima,
                   const fp8::Outputs& outputs);

void find_maxima(const Context& context, const VectorView& elements, float* maxima);
void guess_maxima(const Context& context, const VectorView& elements, float* room);
void quantise(const Context& context, const MatrixView& matrix, fp8::Maxima maxima,
              const fp8::Outputs& outputs, Workspace workspace);
void tile_in_fp8(const Context& context, const fp8::TileCall& call);
void quantise_packed(const Context& context, const two_four::Packed& from, const float* maxima,
                     const fp8::Packed& to);
void quantise_rows(const Context& context, const sparse::Pattern& pattern, const VectorView& values,
                   void* quantised, float* scales);

void hidden_pass(const Context& context, const hidden::PassCall& call);
void sample_packed(const Context& context, const two_four::Packed& from,
                   const hidden::Sample& sample, Workspace workspace);

void sort_pairs(const Context& context, const routing::SortCall& call);
void routing_pass(const Context& context, const routing::PassCall& call);

}  // namespace thinly::cpu::THINLY_ISA
