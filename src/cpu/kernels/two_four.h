// This instruction set's 2:4 kernels.
#pragma once

#include "core/two_four_kernels.h"

namespace thinly::cpu::THINLY_ISA {

void two_four_tile(const Context& context, const two_four::TileCall& call);
void two_four_unpack(const Context& context, const two_four::Packed& packed,
                     const MutableMatrixView& dense);
void two_four_linear(const Context& context, const two_four::LinearCall& call);

inline constexpr two_four::Kernels kTwoFour = {
    .tile = two_four_tile, .unpack = two_four_unpack, .linear = two_four_linear};

}  // namespace thinly::cpu::THINLY_ISA
