// The host side of the products that read a fixed 2:4 weight where it lies.
#include <limits>

#include "cuda/dense/operands.h"
#include "cuda/pipeline/tensor_map.h"
#include "cuda/runtime.h"
#include "cuda/two_four/in_place_launch.h"
#include "cuda/two_four/launchers.h"
#include "cuda/two_four/quantised.h"
#include "formats/fp8_layout.h"
#include "thinly/fp8.h"

namespace thinly::cuda::two_four {
namespace {

using namespace in_place;

struct WeightRows {
  ByteRows values;
  ByteRows bits;
};

WeightRows weight_rows(const Context& context, const Task& task, const LinearCall& call,
                       Workspace& room, int job_rows = 1) {
  const auto padded = [&](const void* data, int64_t stored, int64_t read) {
    const ByteRows rows = {static_cast<const std::byte*>(data), task.pattern.rows, stored};
    if (stored == read) return rows;
    auto* copy = take<std::byte>(room, rows.rows * read);
    pad_rows(context, rows, copy, read, {call.groups, static_cast<int>(call.x.rows), job_rows});
    return ByteRows{copy, rows.rows, read};
  };
  const RowBytes stored = RowBytes::stored(task);
  const RowBytes read = RowBytes::read(task);
  return {padded(call.values.data, stored.values, read.values),
          padded(call.pattern.bitmask, stored.bits, read.bits)};
}

/// Where the last tile along one side of y may start, in units that it cannot cut.
int last_start(const Task& task, int64_t size, int tile, int unit) {
  const bool moves = !task.is_grouped() && size >= tile && size % unit == 0;
  return moves ? static_cast<int>((size - tile) / unit) : std::numeric_limits<int>::max();
}

RoundedTokens rounded(const Context& context, const MatrixView& x, Workspace& room) {
  const int64_t pitch = fp8::row_bytes(x.cols);
  const RoundedTokens tokens = {take<std::byte>(room, x.rows * pitch), pitch,
                                take<float>(room, x.rows)};
  round_tokens(context, x, tokens);
  return tokens;
}

}  // namespace

void in_place_linear(const Context& context, const Task& task, const LinearCall& call) {
  const Setting setting = Setting::of(call.plan.setting);
  const Tile tile = kTiles.at(setting.tile);
  const bool quantised = call.encoding == Encoding::kFp8Rows;
  const int box_rows = tile.rows() / (setting.sharing == Sharing::kWeights ? 2 : 1);
  const bool shares_x = setting.sharing == Sharing::kX;
  const int box_tokens = shares_x ? tile.tokens / 2 : smaller<int>(tile.tokens, call.y.rows);
  Workspace room = call.workspace;
  const WeightRows w = weight_rows(context, task, call, room, 2 * tile.rows());
  Operands operands = {
      .values = byte_tensor_map(w.values, w.values.bytes, box_rows, tile.row_bytes),
      .bits = byte_tensor_map(w.bits, w.bits.bytes, box_rows, kChunkCols / 8),
      .x = {},
      .unrounded_x = {},
      .token_scales = nullptr,
      .row_scales = call.scales,
      .bias = call.bias,
      .schedule = setting.schedule(task),
      .ends = call.groups.ends,
      .groups = static_cast<int>(call.groups.count),
      .rows = static_cast<int>(call.pattern.rows),
      .features = static_cast<int>(call.y.cols),
      .tokens = static_cast<int>(call.y.rows),
      .chunks = static_cast<int>(ceil_div(call.x.cols, kChunkCols)),
      .x_rows = shares_x ? tile.tokens : box_tokens,
      .last_token = last_start(task, call.y.rows, tile.tokens, 1),
      .last_slab = last_start(task, call.y.cols, tile.rows(), tile.rows() / tile.slabs),
  };
  if (tile.rounds) {
    operands.unrounded_x = row_major(context, call.x, room);
  } else if (quantised) {
    const RoundedTokens x = rounded(context, call.x, room);
    operands.x = byte_tensor_map({x.data, call.x.rows, x.pitch}, x.pitch, box_tokens, 128);
    operands.token_scales = x.scales;
  } else {
    const MatrixView x = row_major(context, call.x, room);
    const ByteRows rows = {static_cast<const std::byte*>(x.data), x.rows, 2 * x.cols};
    operands.x = byte_tensor_map(rows, 2 * x.row_stride, box_tokens, 128);
  }
  if (quantised) return launch_product<fp8::E4m3>(context, operands, setting.tile, call.y);
  visit_narrow(call.y.dtype,
               [&]<class T>(T) { launch_product<T>(context, operands, setting.tile, call.y); });
}

void portable_fp8_linear(const Context& context, const Task& task, const LinearCall& call) {
  Workspace room = call.workspace;
  const WeightRows w = weight_rows(context, task, call, room);
  portable_quantised_linear(
      context, {rounded(context, call.x, room), w.values, w.bits, call.scales, call.bias, call.y});
}

}  // namespace thinly::cuda::two_four
