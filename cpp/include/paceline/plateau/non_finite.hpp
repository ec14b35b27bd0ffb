#pragma once

#include "paceline/plateau/detector.hpp"

namespace paceline {

class NonFinite final : public Detector {
 public:
  explicit NonFinite(std::int64_t count = 1);

  // True when the last `count` values were all NaN or infinite.
  bool update(double value);

  std::int64_t count() const { return count_; }

  bool feed(double value, double) override { return update(value); }
  void restart() override { run_ = 0; }
  std::size_t capacity() const override { return 0; }
  std::string text() const override { return "NonFinite(" + std::to_string(count_) + ")"; }
  std::unique_ptr<Detector> clone() const override { return std::make_unique<NonFinite>(*this); }

 private:
  void save_to(DetectorState& state) const override { state.count = run_; }
  void load_from(const DetectorState& state) override;

  std::int64_t count_;
  std::int64_t run_ = 0;
};

}  // namespace paceline
