#pragma once

#include "paceline/detectors/detector.hpp"

namespace paceline {

class NonFinite final : public DetectorOf<NonFinite> {
 public:
  static constexpr const char* kName = "NonFinite";
  static constexpr const char* kDoc =
      R"(True when the last `count` values were all NaN or infinite.

In a rule, it also sees the losses of updates that a gradient scaler skipped.

Args:
    count: How many non-finite values in a row make it true. It must be at least 1.

Example:
    >>> NonFinite(2).scan([float("nan"), 1, float("inf"), float("nan")]).tolist()
    [False, False, False, True])";

  explicit NonFinite(std::int64_t count = 1);

  // True when the last `count` values were all NaN or infinite.
  bool update(double value);

  std::int64_t count() const { return count_; }

  static auto parameters() {
    return std::tuple(defaulted("count", &NonFinite::count, 1, Passing::always_written));
  }

  static auto readings() { return std::tuple(trouble_reading()); }

  Finding feed(const Observation& seen) override;
  void overlook(double value) override;
  void restart() override { run_ = 0; }
  void reset() override { forget(0); }
  void forget(std::int64_t since) override;
  void forget_non_finite() override { forget(0); }
  std::optional<std::int64_t> trouble_since() const override { return since_; }
  bool sees_skipped_updates() const override { return true; }
  void store(Archive& archive) override;

 private:
  std::int64_t count_;
  std::int64_t run_ = 0;               // In a row, since it last fired.
  std::optional<std::int64_t> since_;  // The update of the first in a row, in a rule.
};

}  // namespace paceline
