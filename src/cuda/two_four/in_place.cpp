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

/// The part of an optional vector that belongs to a piece's rows.
VectorView part_of(const VectorView& all, const Piece& piece) {
  if (all.data == nullptr) return all;
  return {static_cast<const std::byte*>(all.data) + piece.first_row * size_of(all.dtype), all.dtype,
          piece.task.pattern.rows};
}

/// x, as all pieces read it.
struct Tokens {
  CUtensorMap map = {};
  MatrixView unrounded = {};
  const float* scales = nullptr;
  int rows = 0;
};

Tokens tokens_of(const Context& context, const LinearCall& call, const Setting& setting,
                 Workspace& room) {
  const Tile tile = kTiles.at(setting.tile);
  const bool shared = setting.sharing == Sharing::kX;
  const int box = shared ? tile.tokens / 2 : smaller(tile.tokens, static_cast<int>(call.y.rows));
  Tokens tokens = {.rows = shared ? tile.tokens : box};
  if (tile.rounds) {
    tokens.unrounded = row_major(context, call.x, room);
  } else if (call.encoding == Encoding::kFp8Rows) {
    const RoundedTokens x = rounded(context, call.x, room);
    tokens.map = byte_tensor_map({x.data, call.x.rows, x.pitch}, x.pitch, box, 128);
    tokens.scales = x.scales;
  } else {
    const MatrixView x = row_major(context, call.x, room);
    const ByteRows rows = {static_cast<const std::byte*>(x.data), x.rows, 2 * x.cols};
    tokens.map = byte_tensor_map(rows, 2 * x.row_stride, box, 128);
  }
  return tokens;
}

void launch_piece(const Context& context, const LinearCall& call, const Piece& piece,
                  const WeightRows& w, const Tokens& x) {
  const Task& task = piece.task;
  const Setting& setting = piece.setting;
  const Tile tile = kTiles.at(setting.tile);
  const int box_rows = tile.rows() / (setting.sharing == Sharing::kWeights ? 2 : 1);
  const auto map = [&](const ByteRows& all, int box_bytes) {
    const ByteRows rows = {all.row(piece.first_row), task.pattern.rows, all.bytes};
    return byte_tensor_map(rows, all.bytes, box_rows, box_bytes);
  };
  MutableMatrixView y = call.y;
  y.data = static_cast<std::byte*>(y.data) + piece.first_row * y.col_stride * size_of(y.dtype);
  y.cols = task.features();
  const Operands operands = {
      .values = map(w.values, tile.row_bytes),
      .bits = map(w.bits, kChunkCols / 8),
      .x = x.map,
      .unrounded_x = x.unrounded,
      .token_scales = x.scales,
      .row_scales = call.scales == nullptr ? nullptr : call.scales + piece.first_row,
      .bias = part_of(call.bias, piece),
      .schedule = setting.schedule(task),
      .ends = call.groups.ends,
      .groups = static_cast<int>(call.groups.count),
      .rows = static_cast<int>(task.pattern.rows),
      .features = static_cast<int>(y.cols),
      .tokens = static_cast<int>(y.rows),
      .chunks = static_cast<int>(ceil_div(call.x.cols, kChunkCols)),
      .x_rows = x.rows,
      .last_token = last_start(task, y.rows, tile.tokens, 1),
      .last_slab = last_start(task, y.cols, tile.rows(), tile.rows() / tile.slabs),
  };
  if (call.encoding == Encoding::kFp8Rows) {
    return launch_product<fp8::E4m3>(context, operands, setting.tile, y);
  }
  visit_narrow(y.dtype, [&]<class T>(T) { launch_product<T>(context, operands, setting.tile, y); });
}

}  // namespace

void in_place_linear(const Context& context, const Task& task, const LinearCall& call) {
  const Setting setting = Setting::of(call.plan.setting);
  Workspace room = call.workspace;
  const WeightRows w = weight_rows(context, task, call, room, 2 * kTiles.at(setting.tile).rows());
  const Tokens x = tokens_of(context, call, setting, room);
  for (const Piece& piece : pieces_of(task, setting)) {
    if (piece.task.pattern.rows > 0) launch_piece(context, call, piece, w, x);
  }
}

void portable_fp8_linear(const Context& context, const Task& task, const LinearCall& call) {
  Workspace room = call.workspace;
  const WeightRows w = weight_rows(context, task, call, room);
  portable_quantised_linear(
      context, {rounded(context, call.x, room), w.values, w.bits, call.scales, call.bias, call.y});
}

}  // namespace thinly::cuda::two_four
