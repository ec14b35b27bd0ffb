#pragma once

#include <optional>

#include "paceline/detectors/detector.hpp"

namespace paceline {

class Trial final : public DetectorOf<Trial> {
 public:
  static constexpr const char* kName = "Trial";
  static constexpr const char* kDoc =
      R"(Scores one of `tune`'s trials by its losses, and is true once that trial is ruined.

A trial is ruined by five losses in a row that are non-finite, or over 10,000 times the larger of 1
and its first two losses. A loss that has ever been 0 or less, as a policy gradient's is, has no
such scale, and is judged only by whether it is finite.

>>> trial = Trial(10)
>>> bool(trial.scan([9, 8, 7, 6, 5, 4, 3, 2, 1, 0]).any()), trial.first_loss, trial.final_loss
(False, 9.0, 0.5))";

  explicit Trial(std::int64_t steps);

  bool update(double value) { return take(seen_, value); }  // One step for each value.

  std::int64_t steps() const { return steps_; }
  bool ruined() const { return ruined_; }
  std::optional<double> first_loss() const { return first_loss_; }
  std::optional<double> final_loss() const;

  static auto parameters() { return std::tuple(required("steps", &Trial::steps)); }
  static auto readings() {
    return std::tuple(
        reading("ruined", &Trial::ruined, "Whether it has fired."),
        reading("first_loss", &Trial::first_loss, "The loss at step 0, if that was finite."),
        reading("final_loss", &Trial::final_loss,
                "The mean of the finite losses in the last fifth of the steps, if it had any."),
        skipped_reading());
  }

  Finding feed(const Observation& seen) override;
  void restart() override { bad_in_a_row_ = 0; }  // What it has read outlasts its firing.
  void reset() override { *this = Trial(steps_); }
  bool sees_skipped_updates() const override { return true; }
  bool requires_losses() const override { return false; }  // A trial may return its own score.
  void store(Archive& archive) override;

 private:
  bool take(std::int64_t step, double value);

  std::int64_t steps_;
  std::int64_t seen_ = 0, bad_in_a_row_ = 0, final_count_ = 0;
  double opening_size_ = 1, final_mean_ = 0;
  std::optional<double> first_loss_;
  bool was_always_positive_ = true, ruined_ = false;
};

}  // namespace paceline
