#pragma once

#include <optional>

#include "paceline/detectors/detector.hpp"

namespace paceline {

class Trial final : public DetectorOf<Trial> {
 public:
  static constexpr const char* kName = "Trial";
  static constexpr const char* kDoc =
      R"(Scores one of `tune`'s trials by its losses, and is true when that trial is ruined.

A trial is ruined by five bad losses in a row. A loss is bad if it is non-finite, or over 10,000
times the largest of 1 and the first two losses. If any loss has been 0 or less, as a policy
gradient's may be, the losses have no such scale, and only a non-finite one is bad.

Args:
    steps: The length of the trial. `final_loss` is the mean over the last fifth of these steps.

Example:
    >>> trial = Trial(10)
    >>> _ = trial.scan([9, 8, 7, 6, 5, 4, 3, 2, 1, 0])
    >>> trial.ruined, trial.first_loss, trial.final_loss
    (False, 9.0, 0.5))";

  explicit Trial(std::int64_t steps);

  bool update(double value) { return take(seen_, value); }  // One step for each value.

  std::int64_t steps() const { return steps_; }
  bool ruined() const { return ruined_; }
  std::optional<double> first_loss() const { return first_loss_; }
  std::optional<double> final_loss() const;

  static auto parameters() { return std::tuple(required("steps", &Trial::steps)); }
  static auto readings() {
    return std::tuple(reading("ruined", &Trial::ruined,
                              "Whether the trial has ever had five bad losses in a row."),
                      reading("first_loss", &Trial::first_loss,
                              "The loss at step 0, or None if there was no finite one."),
                      reading("final_loss", &Trial::final_loss,
                              "The mean of the finite losses in the last fifth of the steps, or "
                              "None if there were none."),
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
