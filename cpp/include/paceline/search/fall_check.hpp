#pragma once

#include <cstdint>
#include <optional>

#include "paceline/stats/loss_level.hpp"

namespace paceline {

// Whether the fall that a search has seen is real. It is not if the loss has no level, as a policy
// gradient's has none, or if the loss keeps going back up, as when two losses take turns.
class FallCheck {
 public:
  void add_loss(double loss);  // Requires a finite one.

  // The loss has been seen to fall from one level to another. Later blocks must stay down.
  void begin(double from, double to);
  void add_block(double mean);

  // After a rollback, the restored weights' loss may be above the fall with no fault in it.
  void forget_fall();

  bool is_real() const;

  void store(Archive& archive);

 private:
  detail::LossLevel level_;
  std::optional<double> halfway_;  // Down the fall.
  std::int64_t blocks_ = 0, blocks_above_ = 0;
};

}  // namespace paceline
