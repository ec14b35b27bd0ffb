// What Spike and Divergence share.
#pragma once

#include <optional>

#include "paceline/detectors/detector.hpp"
#include "paceline/detectors/position.hpp"
#include "paceline/stats/loss_level.hpp"

namespace paceline::detail {

// The base of a detector D that fires once per episode of trouble, and says where it began. D has
//
//   std::optional<Position> take(value, seen, position)   for values that should fall; the onset
//   bool in_episode() const
//   std::optional<Position> suspected_onset() const       of trouble that it has not yet fired on
template <class D>
class EpisodeDetector : public DetectorOf<D> {
 public:
  explicit EpisodeDetector(Mode mode) : mode_(mode) {}

  // True once per episode. With no rate given, the rate is taken to be constant.
  bool update(double value) { return update_at_rate(value, 0); }
  bool update_at_rate(double value, double rate) {
    return feed({given_, given_, value, rate}).fired;
  }

  Mode mode() const { return mode_; }
  std::optional<std::int64_t> onset() const {
    return onset_ ? std::optional(onset_->index) : std::nullopt;
  }

  static auto parameters() { return std::tuple(DetectorOf<D>::mode_parameter()); }

  static auto readings() {
    return std::tuple(DetectorOf<D>::skipped_reading(),
                      reading("onset", &D::onset,
                              "The index of the first value of the trouble that it last fired on, "
                              "or None if it has not fired."),
                      reading("in_episode", &D::in_episode,
                              "Whether it has fired, and the values have not yet recovered."),
                      DetectorOf<D>::trouble_reading());
  }

  Finding feed(const Observation& seen) final {
    const std::optional<Position> began =
        static_cast<D&>(*this).take(seen.value * sign_of(mode_), seen, {given_++, seen.update});
    if (!began) return {};
    onset_ = began;
    return {true, began->update};
  }

  std::optional<std::int64_t> trouble_since() const final {
    const D& self = static_cast<const D&>(*this);
    const std::optional<Position> began = self.in_episode() ? onset_ : self.suspected_onset();
    return began ? std::optional(began->update) : std::nullopt;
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

  // Whether finite values can show trouble. A reward or a score can, even if it opens at 0.
  bool has_level() const { return mode_ == Mode::max || loss_level_.exists(); }

  void store_shared(Archive& archive) {
    archive.count("given", given_);
    archive.field("onset", onset_);
    archive.field("loss_level", loss_level_);
    archive.field("non_finite_since", non_finite_since_);
    this->store_skipped(archive);
  }

  LossLevel loss_level_;
  std::optional<Position> non_finite_since_;  // The first of a run that reaches the latest value.

 private:
  Mode mode_;
  std::int64_t given_ = 0;
  std::optional<Position> onset_;
};

}  // namespace paceline::detail
