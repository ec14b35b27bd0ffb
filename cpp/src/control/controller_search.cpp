// How a Controller follows the search of `auto`.
#include <cmath>

#include "inlining.hpp"
#include "paceline/control/controller.hpp"

namespace paceline {

PACELINE_NOINLINE void Controller::feed_search(const Pending& source, double loss) {
  if (run_.is_held() || (source.is_skipped && std::isfinite(loss))) return;
  // It is told its own rate, so that a cut scales what it finds and what it tried alike.
  const double tried = schedule()(static_cast<double>(source.step));
  const PeakSearch::Outcome outcome =
      search_->observe({source.update, source.step, loss, tried, rate()}, step());
  if (outcome.peak) {
    const double peak = *outcome.peak * run_.effect<Cut>().scale;
    run_.replan(search_->schedule(), "peak", {{}, peak, {}});
  } else if (outcome.replanned) {
    run_.replan(search_->schedule());
  }
  if (!outcome.notice.empty()) run_.notify(outcome.notice);
}

}  // namespace paceline
