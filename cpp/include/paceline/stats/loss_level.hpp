#pragma once

#include <cstdint>

#include "paceline/state/archive.hpp"

namespace paceline::detail {

// Whether a loss has a level, so that a rise or a fall says something about the model.
//
// A policy-gradient loss has none: it opens at about 0 or wanders round 0, and may rise as the
// policy learns. A loss that opens in that way gains a level once it has clearly improved.
class LossLevel {
 public:
  static constexpr double kAboutZero = 1e-4;

  // Requires a finite loss, within kHuge.
  void add(double loss) {
    if (!is_final_) take(loss);
  }

  bool exists() const { return exists_; }

  void store(Archive& archive);

 private:
  void take(double loss);
  void close_block();

  bool exists_ = true, is_final_ = false;  // Only `exists_ == true` can be final.
  std::int64_t count_ = 0, sign_changes_ = 0;
  double last_ = 0;
  bool was_negative_ = false;  // The last loss that was not 0.
  double baseline_ = 0;  // What it must fall below: the first loss if that was about 0, or else 0.
  double mean_ = 0, highest_ = 0;  // Of the open block.
  double previous_mean_ = 0;
  double value_gap_ = 0, block_gap_ = 0;  // The mean distance from each to the next.
};

}  // namespace paceline::detail
