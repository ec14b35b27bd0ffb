#pragma once

#include "paceline/control/actions/action.hpp"

namespace paceline {

class Rollback : public ActionOf<Rollback> {
 public:
  static constexpr const char* kName = "Rollback";
  static constexpr const char* kDoc =
      R"(Go back to the weights from before the trouble began. The step and the data do not go back.

An adapter restores its own snapshot of the weights. If the training loss has only risen, it first
tries the old weights on the next batches, and keeps the current ones unless the old do better. In a
loop of your own, call the controller's `take_rollback()` after each update, and restore the weights
when it returns a number.

The other rules then start afresh, though a `Patience` keeps its best value. Their cuts from before
the trouble stand. Under an adapter that restores weights, those from during it are lifted.

Args:
    factor: What each rollback multiplies the rate by. It must be above 0 and at most 1. By default
        the rate is kept, and is halved only if the trouble comes back soon, which is within 1,000
        updates or a tenth of the run so far. It is not halved for trouble that is the data's fault.
    limit: How many rollbacks the run goes on after. One more goes back a last time, and stops it,
        unless it is for a finite rise that `Divergence` or `Spike` has found. If such a rise soon
        comes back after `limit` rollbacks in a row, their cuts are lifted, and the run goes on with
        no more rollbacks for a rise.

Example:
    >>> controller = Controller(0.1, Rule(NonFinite(), Rollback()))
    >>> [controller.advance(loss) for loss in (1.0, float("nan"), 1.0, float("nan"))]
    [0.1, 0.1, 0.1, 0.05]
    >>> controller.take_rollback()
    1
    >>> controller.take_rollback() is None
    True)";
  static constexpr bool kSteers = false;

  explicit Rollback(std::optional<double> factor = std::nullopt, std::int64_t limit = 5);

  std::optional<double> factor() const { return factor_; }
  std::int64_t limit() const { return limit_; }

  static auto parameters() {
    return std::tuple(defaulted("factor", &Rollback::factor, std::nullopt, Passing::unless_default),
                      defaulted("limit", &Rollback::limit, 5));
  }

  // The latest rollbacks for a finite rise, each of which came soon after the one before.
  struct Streak {
    std::int64_t count = 0;
    double factor = 1;  // The product of their cuts.
    double last_factor = 1;
    double floor = 0, anneal_to = 0;  // Before those.

    void store(Archive& archive);
  };

  struct Effect : NoEffect {
    std::int64_t count = 0;
    std::optional<std::int64_t> request;     // The onset, until the host takes it.
    std::optional<std::int64_t> last_onset;  // Of the trouble behind the latest rollback.
    std::int64_t moves = 0;                  // Since the request was made.
    bool has_host = false;  // One that will take the request, if only after some more updates.
    Streak streak;
    std::vector<std::string> rising_metrics;  // Those whose rises no rollback has ended.

    void moved(RateState& run) {
      if (request && !has_host && ++moves == 10) warn_of_request(run);
    }
    void store(Archive& archive);

    // Asks the host for the weights from before the update `onset`, and the rules to forget since.
    void ask(RateState& run, std::int64_t onset);
    void warn_of_request(RateState& run) const;

    // Whether trouble from this update on has come soon after that of the last rollback.
    bool is_repeat(std::int64_t onset) const;

    // A rise from the update `onset` is no harm. If it is the last rollback's rise come back, that
    // rollback's cut was of no use.
    void lift_cut_that_failed(RateState& run, std::int64_t onset);

    // Undoes the streak's cuts, and takes the rises of the cause's metric for sound from now on.
    void allow_rises(RateState& run, const Cause& cause);
    bool allows_rises_of(std::string_view metric) const;
  };

  bool perform(RateState& run, const Cause& cause) const;

  // Whether a rise from the update `onset` is one that has come back after every rollback allowed.
  bool is_futile(const RateState& run, std::int64_t onset) const;

 private:
  std::optional<double> factor_;
  std::int64_t limit_;
};

}  // namespace paceline
