// Warns, once each, of faults in a run that raise no error. It decides nothing, so none of it is
// stored.
#pragma once

#include "paceline/control/rate_state.hpp"
#include "paceline/control/rule.hpp"

namespace paceline {

class Diagnostics {
 public:
  explicit Diagnostics(const std::vector<Rule>& rules);

  // An update has been made, and not skipped.
  void updated() { skipped_in_a_row_ = 0; }

  // An update, or in a plan that counts epochs an epoch, has been made at this rate.
  void stepped(RateState& run, double rate) {
    if (rate != 0) {
      at_zero_ = 0;
    } else if (++at_zero_ == kUpdatesAtZero) {
      warn_of_zero(run);
    }
  }

  void skipping(RateState& run);                          // A gradient scaler has skipped one.
  void skipped_late(RateState& run, std::int64_t index);  // One that had counted as that update.

  void dropping(RateState& run, std::int64_t in_a_row);  // The host has dropped one.

  void await_loss() { awaits_loss_ = true; }
  void loss_came(RateState& run, double loss) {
    awaits_loss_ = false;
    if (loss != 0) {
      last_nonzero_loss_ = loss;
      zero_losses_ = 0;
    } else if (++zero_losses_ == kZeroLosses) {
      warn_of_zero_loss(run);
    }
  }
  void loss_is_missing(RateState& run);
  // How many updates gave no loss, if rules watch it and none has ever come.
  std::int64_t missing_losses() const { return awaits_loss_ ? missing_ : 0; }

  // The rule with this index is given a value from `step`, or is started afresh by a rise.
  void feeding(RateState& run, const Rule& rule, std::size_t index, std::int64_t step) {
    if (waits_[index].is_open) count_value(run, rule, waits_[index], step);
  }
  void restarting(const Rule& rule, std::size_t index);

 private:
  static constexpr std::int64_t kUpdatesAtZero = 10;
  static constexpr std::int64_t kZeroLosses = 32;

  // A stretch in which rises have kept a rule from having all the values that it needs.
  struct Wait {
    bool is_open = false, has_warned = false;
    std::int64_t first_step = 0, values = 0, since_rise = 0, next_check = 0;
    double highest_rate = 0;
  };

  void warn_of_skips(RateState& run);
  void warn_of_zero(RateState& run);
  void warn_of_zero_loss(RateState& run);
  void count_value(RateState& run, const Rule& rule, Wait& wait, std::int64_t step);

  std::vector<Wait> waits_;
  std::int64_t at_zero_ = 0, skipped_in_a_row_ = 0, missing_ = 0;
  std::int64_t late_skips_in_a_row_ = 0, late_skips_at_ = 0;
  std::int64_t zero_losses_ = 0;  // In a row.
  double last_nonzero_loss_ = 0;
  bool warned_of_zero_loss_ = false;
  bool awaits_loss_ = false, guards_skips_ = false;
  bool warned_of_zero_ = false, warned_of_skips_ = false;
};

}  // namespace paceline
