#include "detectors/divergence/onset.hpp"

#include "stats/robust.hpp"

namespace paceline::divergence {
namespace {

constexpr double kPlunge =
    0.5;  // A positive loss has plunged if it falls to this share of a level,
constexpr double kSteady = 0.2;  // and the level was steady within this share.

// Broken data, such as labels that are all alike, can make the loss plunge, and the harm shows only
// when sound data returns. So a plunge just before `block` is part of the trouble.
std::size_t before_any_plunge(const History& history, std::size_t block) {
  const std::size_t span = std::max(3 * kLeastBlocks, history.size() / 4);
  if (block < span || history[block - span].first.index < history.resumed().index) return block;
  const std::size_t begin = block - span;
  const auto median_of = [&](std::size_t count) {
    std::array<double, History::kBlocks> levels{};
    for (std::size_t i = 0; i < count; ++i) levels[i] = history[begin + i].level;
    return detail::median(levels.data(), count);
  };
  const double usual = median_of(span / 2);
  // The block may already hold some of the rise.
  const double low = std::min(history[block].level, history[block - 1].level);
  if (low < 0 || low >= kPlunge * usual) return block;
  const auto is_usual = [&](double level) { return std::abs(level - usual) <= kSteady * usual; };
  if (!is_usual(median_of(span))) return block;
  while (!is_usual(history[block].level)) --block;
  return block - (block > 0);  // A jump and the plunge after it may average out in one block.
}

}  // namespace

// The start of the last block that was near the best level, since the rise may have begun in it.
Position onset_of_rise(const History& history, const Threshold& threshold) {
  const double scale = std::max(threshold.progress, std::abs(threshold.best));
  const double near =
      std::min(threshold.best + std::min(threshold.margin(), scale) / 3, history.explosion_level());
  std::size_t i = history.size() - 1;
  while (i > 0 && history[i].level > near && history[i].first.index > history.resumed().index) --i;
  return history[before_any_plunge(history, i)].first;
}

}  // namespace paceline::divergence
