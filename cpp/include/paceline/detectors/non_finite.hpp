#pragma once

#include "paceline/detectors/detector.hpp"

namespace paceline {

class NonFinite final : public DetectorOf<NonFinite> {
 public:
  static constexpr const char* kName = "NonFinite";
  static constexpr const char* kDoc =
      R"(True when the last `count` values were all NaN or infinite.

In a rule, it also sees the losses of updates that a gradient scaler skipped.

>>> NonFinite(2).scan([float("nan"), 1, float("inf"), float("nan")]).tolist()
[False, False, False, True])";

  explicit NonFinite(std::int64_t count = 1);

  // True when the last `count` values were all NaN or infinite.
  bool update(double value);

  std::int64_t count() const { return count_; }

  static auto parameters() {
    return std::tuple(defaulted("count", &NonFinite::count, 1, Passing::always_written));
  }

  Finding feed(const Observation& seen) override {
    return update(seen.value) ? Finding{true, seen.first_of(count_)} : Finding{};
  }
  void restart() override { run_ = 0; }
  bool sees_skipped_updates() const override { return true; }
  void store(Archive& archive) override { archive.count("in_a_row", run_, count_); }

 private:
  std::int64_t count_;
  std::int64_t run_ = 0;
};

}  // namespace paceline
