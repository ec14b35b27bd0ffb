#pragma once

#include "paceline/control/actions/action.hpp"

namespace paceline {

class Rollback : public ActionOf<Rollback> {
 public:
  static constexpr const char* kName = "Rollback";
  static constexpr const char* kDoc =
      R"(Go back to the weights from before the trouble began. The step and the data do not go back.

An adapter restores its own snapshot of the weights. In a loop of your own, call the controller's
`take_rollback()` after each update, and restore the weights when it returns a number.

Args:
    factor: What each rollback multiplies the rate by. It must be above 0 and at most 1. By default
        the rate is kept, and is halved only if the trouble comes back soon, which is within 1,000
        updates or a tenth of the run so far.
    limit: How many rollbacks the run goes on after. One more goes back a last time, and stops it.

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

  struct Effect : NoEffect {
    std::int64_t count = 0;
    std::optional<std::int64_t> request;     // The onset, until the host takes it.
    std::optional<std::int64_t> last_onset;  // Of the trouble behind the latest rollback.
    std::int64_t moves = 0;                  // Since the request was made.

    void moved(RateState& run) {
      if (request && ++moves == 10) warn_of_request(run);
    }
    void store(Archive& archive);

    // Asks the host for the weights from before the update `onset`, and the rules to forget since.
    void ask(RateState& run, std::int64_t onset);
    void warn_of_request(RateState& run) const;
  };

  bool perform(RateState& run, const Cause& cause) const;

 private:
  std::optional<double> factor_;
  std::int64_t limit_;
};

}  // namespace paceline
