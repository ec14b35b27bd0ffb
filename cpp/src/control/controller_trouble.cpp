// What a Controller can tell a host that is about to save or to end its run.
#include <algorithm>
#include <cmath>
#include <limits>

#include "paceline/control/controller.hpp"

namespace paceline {

std::optional<std::int64_t> Controller::trouble_since() const {
  std::optional<std::int64_t> earliest = stopped_for_trouble_since_;
  const auto note = [&](std::int64_t onset) {
    earliest = std::min(onset, earliest.value_or(onset));
  };
  for (std::size_t i = 0; i < rules_.size(); ++i) {
    const Rule& rule = rules_[i];
    if (!rule.watches_for_trouble() || !(rule.acts_by<Rollback>() || rule.acts_by<Stop>()))
      continue;
    const std::unique_ptr<Detector> detector = rule.detector().clone();
    for (const DeferredUpdate& update : deferred.updates) {
      const bool is_skipped = update.is_skipped || update.must_be_undone;
      if (!rule.watches_loss() || !update.loss || update.index < progress_[i].first_update ||
          (is_skipped && !detector->sees_skipped_updates())) {
        continue;
      }
      const Finding finding =
          detector->feed({update.index, update.step, *update.loss, update.rate, rate()});
      if (finding.fired) note(finding.since);
    }
    if (const auto since = detector->trouble_since()) note(onset_for(i, *since));
  }
  return earliest;
}

void Controller::act_on_trouble(std::int64_t onset, bool weights_are_non_finite) {
  auto rule = std::find_if(rules_.begin(), rules_.end(), std::mem_fn(&Rule::acts_by<Rollback>));
  if (rule == rules_.end()) {
    rule = std::find_if(rules_.begin(), rules_.end(), [](const Rule& candidate) {
      return candidate.watches_for_trouble() && candidate.acts_by<Stop>();
    });
  }
  if (rule == rules_.end()) return;
  const Cause cause = weights_are_non_finite
                          ? Cause{"weights", std::numeric_limits<double>::quiet_NaN(), onset}
                          : Cause{rule->metric(), {}, onset};
  perform(*rule->action(), cause);
  finish_change();
}

// A logged value sums up all the updates since the one before, and any of them may have done harm.
std::int64_t Controller::onset_for(std::size_t rule, std::int64_t first_bad_value) const {
  return std::max<std::int64_t>(first_bad_value - progress_[rule].widest_spacing, 0);
}

}  // namespace paceline
