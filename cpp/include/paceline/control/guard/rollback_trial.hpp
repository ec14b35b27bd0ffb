// Whether old weights do better than the current ones on today's batches.
//
// A rising loss may come from harmed weights or from changed data, and only other weights can tell
// which. The old ones train for a few updates, and their losses are ranked against the current
// weights' last ones. Ranks are used because exploding losses have no useful mean.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

namespace paceline {

class RollbackTrial {
 public:
  static constexpr std::size_t kOldLosses = 8;      // At most; a trial ends once it is lost.
  static constexpr std::size_t kRecheckLosses = 4;  // Of the current weights, after the old ones'.
  static constexpr double kClearDeviations = 2;     // What "clearly" is, in standard errors.

  enum class Verdict { undecided, recheck_current, old_weights_win, current_weights_win };

  struct Terms {
    // The old weights get later batches than the current ones had. If those are quickly learning
    // new data, the old must beat the losses that they were heading for.
    double current_factor_per_update = 1;
    // The current weights have lost all that they had learned. If the rate did that, it will soon
    // do the same to the old ones, so those may win by their first few losses.
    bool old_may_win_early = false;
    // Where there is nothing to lose, they win at once with a first loss of at most this. That is
    // the one loss of theirs that the rate has not touched.
    std::optional<double> winning_first_loss;
    // The data may get easier during the trial, as sorted batches do at an epoch's end. So if the
    // old weights win, the current ones get a few more batches.
    bool rechecks_current = false;
    // The loss before the rise. Old weights that do not get half way back to it have lost, since
    // most of the rise is then the data's doing.
    std::optional<double> level_to_regain;
  };

  // `current` has the current weights' last losses. Lower is better, and a NaN is the worst.
  RollbackTrial(std::vector<double> current, Terms terms);

  // Takes the next loss: of the old weights, or after `recheck_current`, of the current ones.
  Verdict add(double loss);

  // For a trial that cannot go on.
  bool has_evidence() const { return !old_.empty(); }
  bool do_old_weights_lead() const;
  const std::vector<double>& old_losses() const { return old_; }

  bool is_won_by_first_loss() const;
  // Whether they did worse than the current ones, and did not just fail to do clearly better.
  bool did_old_weights_do_worse() const { return lost_pairs_ > half_of_pairs(old_.size()); }

 private:
  Verdict judge_old_weights();
  Verdict judge_recheck() const;
  Verdict after_old_weights_win();
  bool have_old_weights_mended_rise() const;
  double clear_margin(std::size_t old_count) const;
  double half_of_pairs(std::size_t old_count) const;
  double most_lost_pairs() const;  // With which the old weights still win a whole trial.

  std::vector<double> current_, old_, recheck_;
  Terms terms_;
  bool is_rechecking_ = false;
  // Of the pairs of an old loss and a current one, those in which the old is higher. A tie is half.
  double lost_pairs_ = 0;
};

}  // namespace paceline
