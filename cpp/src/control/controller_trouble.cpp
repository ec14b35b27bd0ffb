// What a Controller can tell a host that is about to save or to end its run.
#include <algorithm>
#include <cmath>
#include <limits>

#include "paceline/control/controller.hpp"

namespace paceline {
namespace {

// Fewer updates in a row than this may fail by bad luck with the batches.
constexpr std::int64_t kSuspectFailures = 8;

bool guards(const Rule& rule) {
  return rule.watches_for_trouble() && (rule.acts_by<Rollback>() || rule.acts_by<Stop>());
}

std::optional<std::int64_t> earlier_of(std::optional<std::int64_t> one,
                                       std::optional<std::int64_t> other) {
  return one && other ? std::min(one, other) : one ? one : other;
}

}  // namespace

std::optional<std::int64_t> Controller::trouble_since(bool weights_are_non_finite,
                                                      std::size_t unshared) const {
  std::optional<std::int64_t> earliest = earlier_of(stopped_for_trouble_since_, trial_onset());
  const std::int64_t fewest_failures = weights_are_non_finite ? 1 : kSuspectFailures;
  // A gradient scaler skips a run's first updates on purpose, while it looks for its scale.
  if (guard_.failed_in_a_row >= fewest_failures && guard_.first_failed > 0 && guarding_rule()) {
    earliest = earlier_of(earliest, guard_.first_failed);
  }
  for (std::size_t i = 0; i < rules_.size(); ++i) {
    earliest = earlier_of(earliest, suspicion_of(i, weights_are_non_finite, unshared));
  }
  return earliest;
}

std::optional<std::int64_t> Controller::suspicion_of(std::size_t index, bool weights_are_non_finite,
                                                     std::size_t unshared) const {
  const Rule& rule = rules_[index];
  if (!guards(rule)) return {};
  const bool counts_non_finite = weights_are_non_finite || !checks_weights_for(rule);
  const bool counts_rises =
      !(rule.acts_by<Rollback>() && run_.effect<Rollback>().allows_rises_of(rule.metric()));
  const std::unique_ptr<Detector> detector = rule.detector().clone();
  std::optional<std::int64_t> earliest;
  for (std::size_t i = 0; i + unshared < deferred.updates.size(); ++i) {
    const DeferredUpdate& update = deferred.updates[i];
    const bool is_skipped = update.is_skipped || update.must_be_undone;
    if (!rule.watches_loss() || !update.loss || update.index < progress_[index].first_update ||
        (is_skipped && !detector->sees_skipped_updates())) {
      continue;
    }
    const bool counts = std::isfinite(*update.loss) ? counts_rises : counts_non_finite;
    if (!counts && !std::isfinite(*update.loss)) continue;
    const Finding finding =
        detector->feed({update.index, update.step, *update.loss, update.rate, rate()});
    if (finding.fired && counts) earliest = earlier_of(earliest, finding.since);
  }
  if (!counts_non_finite) detector->forget_non_finite();
  if (!counts_rises) detector->accept_level(0);
  if (const auto since = detector->trouble_since()) {
    earliest = earlier_of(earliest, onset_for(index, *since));
  }
  return earliest;
}

std::optional<std::int64_t> Controller::likely_harm_since() const {
  if (!guard_.trial) return trouble_since(false);
  const auto& [alarm, comparison] = *guard_.trial;
  const bool has_evidence = comparison && comparison->has_evidence();
  const bool is_harm = has_evidence ? comparison->do_old_weights_lead() : !alarm.is_accepted;
  return is_harm ? std::optional(alarm.onset) : std::nullopt;
}

std::optional<std::int64_t> Controller::planned_end() const {
  std::optional<std::int64_t> end = run_.effect<Stop>().due;
  const Anneal::Effect& anneal = run_.effect<Anneal>();
  if (anneal.start) end = earlier_of(end, *anneal.start + anneal.steps);
  if (search_) end = earlier_of(end, search_->end());
  return end;
}

void Controller::settle() {
  const std::optional<std::int64_t> onset = likely_harm_since();
  const bool has_evidence =
      guard_.trial && guard_.trial->comparison && guard_.trial->comparison->has_evidence();
  const bool is_harm = onset && (has_evidence || !may_leave_untried_rise());
  if (guard_.trial && is_harm) {
    keep_old_weights();
  } else if (has_evidence) {
    keep_current_weights();
  } else if (guard_.trial) {
    end_trial_on_current_weights();
  }
  if (onset && !is_harm) {
    for (std::size_t i = 0; i < rules_.size(); ++i) {
      if (rules_[i].watches_loss() && rules_[i].acts_by<Rollback>()) accept_level(i);
    }
  }
  if (const auto remaining = trouble_since(false)) act_on_trouble(*remaining, false);
  finish_change();
}

// With no trial to go by, a rise is taken for harm, unless this loss has risen by design before or
// is well on its way back.
bool Controller::may_leave_untried_rise() const {
  const LossRecord& losses = guard_.losses;
  if (losses.has_exploded() || guard_.failed_in_a_row >= kSuspectFailures) return false;
  if (guard_.rises_by_design()) return true;
  return losses.is_half_way_back() && !losses.has_lost_all();
}

void Controller::act_on_trouble(std::int64_t onset, bool weights_are_non_finite) {
  const std::optional<std::size_t> index = guarding_rule();
  if (!index) return;
  const Cause cause = weights_are_non_finite
                          ? Cause{"weights", std::numeric_limits<double>::quiet_NaN(), onset}
                          : Cause{rules_[*index].metric(), {}, onset, Trouble::finite_rise};
  perform_guards_action(*index, cause);
  finish_change();
}

std::optional<std::size_t> Controller::guarding_rule() const {
  auto rule = std::find_if(rules_.begin(), rules_.end(), std::mem_fn(&Rule::acts_by<Rollback>));
  if (rule == rules_.end()) rule = std::find_if(rules_.begin(), rules_.end(), guards);
  if (rule == rules_.end()) return {};
  return static_cast<std::size_t>(rule - rules_.begin());
}

void Controller::perform_guards_action(std::size_t index, const Cause& cause) {
  perform(*rules_[index].action(), cause);
  if (stopped() && rules_[index].acts_by<Stop>()) {
    stopped_for_trouble_since_ = earlier_of(stopped_for_trouble_since_, cause.since);
  }
}

// A logged value sums up all the updates since the one before, and any of them may have done harm.
std::int64_t Controller::onset_for(std::size_t rule, std::int64_t first_bad_value) const {
  return std::max<std::int64_t>(first_bad_value - progress_[rule].widest_spacing, 0);
}

}  // namespace paceline
