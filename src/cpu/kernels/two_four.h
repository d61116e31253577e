// This instruction set's 2:4 kernels.
#pragma once

#include "core/two_four_kernels.h"

namespace thinly::cpu::THINLY_ISA {

void two_four_tile(const Context& context, const two_four::TileCall& call);
void two_four_unpack(const Context& context, const two_four::Packed& packed,
                     const MutableMatrixView& dense);
void two_four_linear(const Context& context, const two_four::LinearCall& call);
void two_four_sample(const Context& context, const two_four::SampleCall& call);
void two_four_fused_linear(const Context& context, const two_four::LinearCall& call,
                           const fused::Epilogue& epilogue);

inline constexpr two_four::Kernels kTwoFour = {.tile = two_four_tile,
                                               .unpack = two_four_unpack,
                                               .linear = two_four_linear,
                                               .sample = two_four_sample,
                                               .fused_linear = two_four_fused_linear};

}  // namespace thinly::cpu::THINLY_ISA
