#include "plan/in_place.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/check.h"
#include "thinly/fp8.h"

namespace thinly::cuda::two_four::in_place {
namespace {

/// What the card idles for between two launches, beyond each one's own start.
constexpr double kSecondLaunchMicroseconds = 1;

bool is_quantised(const Task& task) { return task.is(Format::kTwoFour, Encoding::kFp8Rows); }

int64_t chunks_of(const Task& task) { return ceil_div(task.pattern.cols, kChunkCols); }

/// How many groups are likely to have tokens. Without groups, all tokens form one.
int64_t busy_groups(const Task& task) {
  if (!task.is_grouped()) return 1;
  const auto groups = static_cast<double>(task.problem.groups);
  const double idle = std::exp(-static_cast<double>(task.problem.tokens) / groups);
  return std::max<int64_t>(std::llround(groups * (1 - idle)), 1);
}

/// The columns of tiles that are likely. A group's last is half empty on average, and groups differ
/// enough in size that some overflow a narrow tile which would hold their mean.
int64_t likely_columns(const Task& task, const Tile& tile) {
  const int64_t busy = busy_groups(task);
  const int64_t full = ceil_div(task.problem.tokens, tile.tokens);
  if (!task.is_grouped()) return full;
  return std::max(busy, full + busy / 2) + (tile.is_narrow() ? std::min(busy, full) / 2 : 0);
}

Schedule schedule_with(const Task& task, const Setting& setting, int64_t columns) {
  const int height = kTiles.at(setting.tile).rows();
  const int64_t rows = ceil_div(task.features(), height);
  require(rows * columns <= kMaxExtent / kMostCluster, "a result of ", task.problem.tokens, " x ",
          task.features(), " is too large for one call");
  return Schedule::of(rows, columns, ceil_div(kBandRows, height), setting.sharing, setting.parts);
}

/// The padded copies of the values and the bits.
int64_t padded_bytes(const Task& task) {
  const RowBytes stored = RowBytes::stored(task);
  const RowBytes read = RowBytes::read(task);
  return (stored.values == read.values ? 0 : array_bytes(task.pattern.rows, read.values)) +
         (stored.bits == read.bits ? 0 : array_bytes(task.pattern.rows, read.bits));
}

double padding_microseconds(const Task& task) {
  const auto bytes = static_cast<double>(padded_bytes(task));
  return bytes == 0 ? 0 : kLaunchMicroseconds + task.moving(2 * bytes);
}

int64_t rounded_bytes(const Task& task) {
  return array_bytes(task.problem.tokens, fp8::row_bytes(task.pattern.cols)) +
         array_bytes(task.problem.tokens, sizeof(float));
}

bool can_run(const Task& task, const Setting& setting) {
  const Tile tile = kTiles.at(setting.tile);
  const int cluster = setting.parts * (setting.sharing == Sharing::kNothing ? 1 : 2);
  const int64_t chunks = std::max<int64_t>(chunks_of(task), 1);
  if (cluster > std::min(kMostCluster, task.target.multiprocessors)) return false;
  if (setting.parts > chunks || (tile.is_narrow() && setting.sharing != Sharing::kNothing)) {
    return false;
  }
  if (setting.last_wave && (setting.parts == 1 || tile.is_narrow() || task.is_grouped())) {
    return false;
  }
  if (task.is_grouped()) {
    return task.problem.groups <= kMostGroups && !tile.rounds &&
           setting.sharing != Sharing::kWeights;
  }
  return !tile.rounds || (is_quantised(task) && task.is_narrow() &&
                          task.problem.tokens <= tile.tokens && task.pattern.cols % 8 == 0 &&
                          ceil_div(chunks, setting.parts) * kChunkCols <= kMostRoundedCols);
}

/// Leaves out the settings that could never win, which `tune` would otherwise have to time.
bool is_plausible(const Task& task, const Setting& setting) {
  const int64_t tokens = ceil_div(task.problem.tokens, busy_groups(task));
  const int64_t most_tokens = smaller(task.problem.tokens, 4 * tokens);
  const Tile tile = kTiles.at(setting.tile);
  const int width = tile.tokens;
  const int64_t tiles = ceil_div(task.features(), tile.rows()) * likely_columns(task, tile);
  return width < std::max<int64_t>(2 * most_tokens, 16) && (width >= 128 || tokens <= 4 * width) &&
         (setting.sharing != Sharing::kWeights || tokens > width) &&
         (setting.parts == 1 || tiles * setting.parts <= 3 * int64_t{task.target.multiprocessors});
}

/// A cluster lies within one group of multiprocessors. These sizes are typical of an H100's.
int resident_clusters(const Target& target, const Tile& tile, int cluster) {
  int count = 0;
  for (const int group : {18, 18, 18, 18, 16, 16, 16, 12}) {
    count += group * (tile.is_narrow() ? 2 : 1) / cluster;
  }
  return std::max(count * target.multiprocessors / 132, 1);
}

/// Fitted to an H200, like the three below.
double chunk_microseconds(const Task& task, const Tile& tile, const Schedule& schedule) {
  const double element = is_quantised(task) ? 1 : 2;
  const double crowd =
      static_cast<double>(schedule.jobs()) * schedule.cluster() / task.target.multiprocessors;
  if (tile.is_narrow()) {
    const double bytes =
        tile.rows() * (128 * element + 32) + (tile.rounds ? 0 : 256 * element * tile.tokens);
    const double alone = 0.036 + 0.248 * bytes / 20480 + 0.0009 * tile.tokens;
    return alone * (1 + 0.42 * std::min(crowd, 2.0) + (crowd > 1 ? 0.93 : 0));
  }
  const double alone = (is_quantised(task) ? 0.03 : 0) + (0.187 + 0.00191 * tile.tokens) * element;
  // Sharing x pays only in a long run of the widest tile, which the card's power limits.
  const bool spares_power = schedule.sharing == Sharing::kX && tile.tokens == 256 && crowd > 4;
  const double traffic = schedule.sharing == Sharing::kWeights ? 0.2 : spares_power ? 0.28 : 0.32;
  return alone * (0.08 + 0.46 * tile.slabs) * (1 + traffic * std::min(crowd, 1.0));
}

double rounding_microseconds(const Task& task, const Tile& tile) {
  if (!is_quantised(task)) return 0;
  const auto tokens = static_cast<uint64_t>(task.problem.tokens);
  const auto cols = static_cast<double>(task.pattern.cols);
  // A block shares its warps out among a power of two of tokens.
  return tile.rounds ? 0.081e-3 * cols * static_cast<double>(std::bit_ceil(tokens))
                     : 1.55 + 0.7e-6 * cols * static_cast<double>(tokens);
}

/// A job's sums, from the last MMA until they are written.
double ending_microseconds(const Task& task, const Tile& tile, int parts) {
  const int64_t tokens = smaller(ceil_div(task.problem.tokens, busy_groups(task)), tile.tokens);
  const double sums = static_cast<double>(tokens) * tile.slabs / 2;
  return parts > 1 ? 0.39 * parts + (is_quantised(task) ? 0.0135 : 0.0177) * sums : 0.011 * sums;
}

double hopper_microseconds(const Task& task, const Setting& setting) {
  const Tile tile = kTiles.at(setting.tile);
  const Schedule schedule = schedule_with(task, setting, likely_columns(task, tile));
  const int places = resident_clusters(task.target, tile, schedule.cluster());
  const auto waves = static_cast<double>(ceil_div(schedule.jobs(), places));
  const double running = waves * static_cast<double>(ceil_div(chunks_of(task), setting.parts)) *
                         chunk_microseconds(task, tile, schedule);
  const auto read = static_cast<double>(busy_groups(task) * task.features() * task.pattern.cols);
  const double streaming = task.moving(read * (is_quantised(task) ? 0.625 : 1.125)) * 0.62;
  const double ending = ending_microseconds(task, tile, setting.parts);
  // The two limits overlap, but not wholly.
  const double overlapped = std::pow(std::pow(running, 4) + std::pow(streaming, 4), 0.25);
  return 1.15 + overlapped + waves * ending;
}

/// There must be a full wave, and the rest must be sure to fit in one more once it is split. Cards
/// differ in how many clusters they can place, so a fifth of this one stays free.
bool is_worth_two_launches(const Piece& whole, const Piece& split) {
  const Schedule last = split.setting.schedule(split.task);
  const int64_t blocks = int64_t{last.jobs()} * last.cluster();
  return whole.task.pattern.rows > 0 && blocks > 0 &&
         5 * blocks <= 4 * int64_t{split.task.target.multiprocessors};
}

std::optional<Estimate> estimate_hopper(const Task& task, int number) {
  const Setting setting = Setting::of(number);
  const bool plain = task.is(Format::kTwoFour) && task.is_narrow() && !task.pattern.flipped &&
                     task.problem.product == Product::kLinear;
  if (task.target.backend != Backend::kHopper || !(plain || is_quantised(task)) ||
      !can_run(task, setting)) {
    return {};
  }
  const auto [whole, split] = pieces_of(task, setting);
  if (!is_plausible(split.task, split.setting)) return {};
  const Tile tile = kTiles.at(setting.tile);
  double microseconds = padding_microseconds(task) + rounding_microseconds(task, tile) +
                        hopper_microseconds(split.task, split.setting);
  if (setting.last_wave) {
    if (!is_worth_two_launches(whole, split)) return {};
    microseconds += hopper_microseconds(whole.task, whole.setting) + kSecondLaunchMicroseconds;
  }
  const bool has_pass = !plain && !tile.rounds;
  return Estimate{microseconds,
                  padded_bytes(task) + (has_pass ? rounded_bytes(task) : task.row_major_x_bytes())};
}

std::string describe_hopper(const Target& /*target*/, int number) {
  const auto [tile, sharing, parts, last_wave] = Setting::of(number);
  return "hopper in place " + std::to_string(kTiles.at(tile).rows()) + "x" +
         std::to_string(kTiles.at(tile).tokens) + suffix_of(sharing) +
         (kTiles.at(tile).rounds ? " rounding x" : "") + (last_wave ? " last wave" : "") +
         (parts > 1 ? " split " + std::to_string(parts) : "");
}

std::optional<Estimate> estimate_portable(const Task& task, int /*setting*/) {
  if (task.target.backend != Backend::kPortable || !is_quantised(task)) return {};
  return Estimate{0, padded_bytes(task) + rounded_bytes(task)};
}

}  // namespace

Schedule Setting::schedule(const Task& task) const {
  const int width = kTiles.at(tile).tokens;
  const int64_t tokens = task.problem.tokens;
  return schedule_with(task, *this,
                       task.is_grouped() ? most_columns(task.problem.groups, tokens, width)
                                         : ceil_div(tokens, width));
}

std::array<Piece, 2> pieces_of(const Task& task, const Setting& setting) {
  Piece whole = {task, {setting.tile, setting.sharing, 1}, 0};
  Piece split = {task, {setting.tile, setting.sharing, setting.parts}, 0};
  if (setting.last_wave) {
    const Schedule all = whole.setting.schedule(task);
    const int places = task.target.multiprocessors / all.cluster();
    const int64_t job_rows = kTiles.at(setting.tile).rows() * (all.sharing == Sharing::kX ? 2 : 1);
    const int in_full_waves = all.jobs() / places * places / std::max(all.columns, 1);
    split.first_row = smaller(in_full_waves * job_rows, task.pattern.rows);
  }
  whole.task.pattern.rows = split.first_row;
  split.task.pattern.rows -= split.first_row;
  return {whole, split};
}

RowBytes RowBytes::stored(const Task& task) {
  const int64_t cols = task.pattern.cols;
  return {two_four_row_slots(cols) * (is_quantised(task) ? 1 : 2), ceil_div(cols, 8)};
}

RowBytes RowBytes::read(const Task& task) {
  const RowBytes from = stored(task);
  // The TMA fills in what lies past a row's end, but the portable kernel reads whole steps.
  const int multiple = task.target.backend == Backend::kHopper ? kVectorBytes : 4 * kVectorBytes;
  return {round_up(from.values, multiple), round_up(from.bits, kVectorBytes)};
}

const Variants kHopperVariants = {Kernel::kHopperInPlace, Setting::kCount, estimate_hopper,
                                  describe_hopper, Grouping::kEither};

const Variants kPortableVariants = {
    Kernel::kPortableFp8, 1, estimate_portable,
    [](const Target&, int) { return std::string("portable, widened to 16 bits"); }};

}  // namespace thinly::cuda::two_four::in_place
