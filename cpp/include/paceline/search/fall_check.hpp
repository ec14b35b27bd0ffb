#pragma once

#include <cstdint>
#include <optional>

#include "paceline/stats/loss_level.hpp"

namespace paceline {

// Whether the fall that a search has seen is real. It is not if the loss has no level, as a policy
// gradient's has none, or if the loss keeps going back up, as when two losses take turns.
class FallCheck {
 public:
  void add_loss(double loss);  // Requires a finite loss.

  // Records that the mean loss has fallen from `from` to `to`.
  void begin(double from, double to);

  // Takes the mean loss of a later block. After a real fall, most stay below its halfway level.
  void add_block(double mean);

  // Call it after a rollback. The restored weights may have a higher loss though the fall was real.
  void forget_fall();

  bool is_real() const;

  void store(Archive& archive);

 private:
  detail::LossLevel level_;
  std::optional<double> halfway_;  // The loss halfway down the fall.
  std::int64_t blocks_ = 0;        // The number of blocks since the fall.
  std::int64_t blocks_above_ = 0;  // How many of them were above halfway_.
};

}  // namespace paceline
