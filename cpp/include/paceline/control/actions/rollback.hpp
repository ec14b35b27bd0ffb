#pragma once

#include "paceline/control/actions/action.hpp"

namespace paceline {

class Rollback : public ActionOf<Rollback> {
 public:
  static constexpr const char* kName = "Rollback";
  static constexpr const char* kDoc =
      R"(Go back to the weights from before the trouble began, and multiply the rate by `factor`.

The step and the data go on. Firing once more after `limit` rollbacks stops the run. An adapter
restores its own snapshot; in a loop of your own, ask `take_rollback()` after each update.

>>> c = Controller(0.1, Rule(NonFinite(2), Rollback()))
>>> [c.advance(loss) for loss in (1.0, float("nan"), float("nan"))]
[0.1, 0.1, 0.05]
>>> c.take_rollback(), c.take_rollback()
(1, None))";
  static constexpr bool kSteers = false;

  explicit Rollback(double factor = 0.5, std::int64_t limit = 5);

  double factor() const { return factor_; }
  std::int64_t limit() const { return limit_; }

  static auto parameters() {
    return std::tuple(defaulted("factor", &Rollback::factor, 0.5, Passing::always_written),
                      defaulted("limit", &Rollback::limit, 5));
  }

  struct Effect : NoEffect {
    std::int64_t count = 0;
    std::optional<std::int64_t> request;  // The onset, until the host takes it.
    std::int64_t reach = 0;  // The earliest onset that the host could serve. Not stored.
    std::int64_t moves = 0;  // Since the request was made.

    void moved(RateState& run) {
      if (request && ++moves == 10) warn_of_request(run);
    }
    void store(Archive& archive);

    void warn_of_request(RateState& run) const;
  };

  bool perform(RateState& run, const Cause& cause) const;

 private:
  double factor_;
  std::int64_t limit_;
};

}  // namespace paceline
