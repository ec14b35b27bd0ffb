#include "paceline/search/fall_check.hpp"

#include "stats/robust.hpp"

namespace paceline {
namespace {

// A real fall leaves at most one block in so many above its halfway level.
constexpr std::int64_t kBlocksPerReturn = 4;

}  // namespace

void FallCheck::add_loss(double loss) { level_.add(detail::bounded(loss)); }

void FallCheck::begin(double from, double to) { halfway_ = 0.5 * (from + to); }

void FallCheck::add_block(double mean) {
  if (!halfway_) return;
  ++blocks_;
  blocks_above_ += mean > *halfway_;
}

void FallCheck::forget_fall() {
  halfway_.reset();
  blocks_ = blocks_above_ = 0;
}

bool FallCheck::is_real() const {
  return level_.exists() && kBlocksPerReturn * blocks_above_ <= blocks_;
}

void FallCheck::store(Archive& archive) {
  archive.field("loss_level", level_);
  archive.finite("halfway", halfway_);
  archive.count("blocks", blocks_);
  archive.count("blocks_above", blocks_above_, blocks_);
}

}  // namespace paceline
