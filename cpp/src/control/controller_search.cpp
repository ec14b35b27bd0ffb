// How a Controller follows the search of `auto`.
#include <algorithm>
#include <cmath>

#include "inlining.hpp"
#include "paceline/control/controller.hpp"

namespace paceline {

void Controller::set_search_fallback(bool can_restore, std::optional<double> own_rate) {
  // An optimizer that leaves its rate to `auto` may hold 0, which is no rate to go on at.
  if (own_rate && !(*own_rate > 0 && std::isfinite(*own_rate))) own_rate.reset();
  search_fallback_ = {can_restore, own_rate};
}

PeakSearch::Fallback Controller::search_fallback() const {
  if (search_fallback_) return *search_fallback_;
  return {rolls_back_, {}};
}

PACELINE_NOINLINE void Controller::feed_search(const Update& source, double loss) {
  if (run_.is_held() || (source.is_skipped && std::isfinite(loss))) return;
  // One bad batch says nothing of the rate, if the host has kept it from harming the weights.
  const bool is_checked = source.gradients.checked > 0;
  if (is_checked && !std::isfinite(loss) && guard_.failed_in_a_row < 2) return;
  // It is told its own rate, so that a cut scales what it finds and what it tried alike.
  const double tried = schedule()(static_cast<double>(source.step));
  const PeakSearch::Outcome outcome =
      search_->observe({source.index, source.step, loss, tried, rate()}, step(), search_fallback());
  if (outcome.peak) {
    const double peak = *outcome.peak * run_.effect<Cut>().scale;
    run_.replan(search_->schedule(), "peak", {{}, peak, {}});
  } else if (outcome.restores) {
    run_.effect<Rollback>().ask(run_, 0);
    run_.replan(search_->schedule(), "rollback", {kLoss, loss, 0});
    forget_abandoned();
  } else if (outcome.replanned) {
    run_.replan(search_->schedule());
  }
  // The program may have kept the starting weights, though the search could not count on that.
  if (outcome.stops && !outcome.restores) run_.effect<Rollback>().request = 0;
  if (outcome.stops) Stop().perform(run_, {kLoss, loss, {}});
  if (!outcome.notice.empty()) run_.notify(outcome.notice);
}

}  // namespace paceline
