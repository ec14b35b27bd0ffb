// What Spike and Divergence share.
#pragma once

#include <optional>

#include "paceline/detectors/detector.hpp"

namespace paceline::detail {

// Where a value stands: among those that a detector was given, and among the run's updates.
struct Position {
  std::int64_t index = 0, update = 0;

  void store(Archive& archive) {
    archive.count("index", index);
    archive.count("update", update);
  }
};

// The base of a detector D that fires once per episode of trouble, and says where it began. D has
// `std::optional<Position> take(value, rate, place)`, for values that should fall.
template <class D>
class EpisodeDetector : public DetectorOf<D> {
 public:
  explicit EpisodeDetector(Mode mode) : mode_(mode) {}

  // True once per episode. Outside a rule the rate is unknown, and is taken to be constant.
  bool update(double value) { return feed({given_, given_, value}).fired; }

  Mode mode() const { return mode_; }
  std::optional<std::int64_t> onset() const { return onset_; }

  static auto parameters() { return std::tuple(DetectorOf<D>::mode_parameter()); }

  static auto readings() {
    return std::tuple(DetectorOf<D>::skipped_reading(),
                      reading("onset", &D::onset,
                              "The index of the value at which the trouble that it last fired on "
                              "began, or None."));
  }

  Finding feed(const Observation& seen) final {
    const std::optional<Position> began = static_cast<D&>(*this).take(
        seen.value * sign_of(mode_), seen.rate, {given_++, seen.update});
    if (!began) return {};
    onset_ = began->index;
    return {true, began->update};
  }

  void overlook(double) final { ++given_; }

  // An episode outlasts the firing, or a dead run would fire again and again.
  void restart() final {}

  void reset() final {
    const bool was_assumed = this->mode_was_assumed;
    static_cast<D&>(*this) = D(mode_);
    this->mode_was_assumed = was_assumed;
  }

 protected:
  std::int64_t given() const { return given_; }

  void store_counts(Archive& archive) {
    archive.count("given", given_);
    archive.count("onset", onset_);
    this->store_skipped(archive);
  }

 private:
  Mode mode_;
  std::int64_t given_ = 0;
  std::optional<std::int64_t> onset_;
};

}  // namespace paceline::detail
