#include "paceline/control/deferred_losses.hpp"

#include <utility>

namespace paceline {

void DeferredLosses::mark_sent() {
  for (DeferredUpdate& each : updates) each.is_sent = true;
}

void DeferredLosses::fill(bool sent, const Slots& losses, const Slots& skips, bool are_means) {
  for (DeferredUpdate& each : updates) {
    if (each.is_sent != sent) continue;
    if (each.slot < losses.size() && (std::exchange(each.loss_is_in_slot, false) || are_means)) {
      each.loss = losses[each.slot];
    }
    if (each.slot < skips.size() && std::exchange(each.skip_is_in_slot, false)) {
      each.must_be_undone = skips[each.slot].value_or(0) != 0;
    }
  }
}

void DeferredLosses::align(std::int64_t ticks, std::int64_t period) {
  std::int64_t slot = ticks % period;
  for (auto each = updates.rbegin(); each != updates.rend(); ++each) {
    each->is_sent = --slot < 0;
    each->slot = each->is_sent ? kNoSlot : static_cast<std::size_t>(slot);
  }
}

}  // namespace paceline
