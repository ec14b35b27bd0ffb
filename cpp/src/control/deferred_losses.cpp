#include "paceline/control/deferred_losses.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace paceline {

void DeferredLosses::mark_sent() {
  for (DeferredUpdate& update : updates) update.is_sent = true;
}

void DeferredLosses::fill(bool sent, const Slots& losses, const Slots& drops, const Slots& skips,
                          bool are_means) {
  for (DeferredUpdate& update : updates) {
    if (update.is_sent != sent) continue;
    if (update.slot < losses.size() &&
        (std::exchange(update.loss_is_in_slot, false) || are_means)) {
      update.loss = losses[update.slot];
    }
    if (update.slot < drops.size() &&
        (std::exchange(update.drops_are_in_slot, false) || are_means)) {
      const double count = std::ceil(drops[update.slot].value_or(0));  // Any rank's drop counts.
      const auto most = static_cast<double>(update.gradients.checked);
      update.gradients.dropped = count > 0 ? static_cast<std::int64_t>(std::min(count, most)) : 0;
    }
    if (update.slot < skips.size() && std::exchange(update.skip_is_in_slot, false)) {
      update.must_be_undone = skips[update.slot].value_or(0) != 0;
    }
  }
}

void DeferredLosses::align(std::int64_t ticks, std::int64_t period) {
  std::int64_t slot = ticks % period;
  for (auto update = updates.rbegin(); update != updates.rend(); ++update) {
    update->is_sent = --slot < 0;
    update->slot = update->is_sent ? kNoSlot : static_cast<std::size_t>(slot);
  }
}

}  // namespace paceline
