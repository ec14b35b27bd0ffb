// What the guard remembers of the training loss: its latest values, and what it began at.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <vector>

#include "paceline/control/guard/fall_from_peak.hpp"
#include "paceline/state/archive.hpp"

namespace paceline {

class LossRecord {
 public:
  void add(std::int64_t update, double loss) {
    const std::size_t slot = count_++ % kLatest;
    earlier_[slot] = latest_[slot].value;
    latest_[slot] = {update, loss};
    if (std::isfinite(loss)) fall_.add(loss);
    if (restored_) note_restored_loss(loss);
    if (!untrained_ || count_ % kLatest == 0) update_levels(update, loss);
  }

  // The last few losses, of those from the update `since` on, and from any jump or explosion on.
  std::vector<double> latest(std::int64_t since) const;
  std::optional<double> last() const;
  void forget_latest();  // At a rollback.

  // What each update multiplies the loss by, if it has clearly fallen since a recent peak. Else 1.
  double factor_per_update() const;

  // Whether the model is learning the data that brought the latest rise.
  bool shows_learning() const;

  // The lowest level since the last rollback, or since a level was last accepted.
  std::optional<double> lowest() const { return lowest_; }
  bool has_fallen() const { return fell_at_.has_value(); }  // Clearly, from the untrained level.

  // These are false unless the run began with a positive loss.
  bool has_lost_all() const;  // The loss had fallen, and stays at the untrained level or above.
  bool is_dead() const;       // It is at that level, and not above.
  bool is_worse_than_untrained() const;  // Each loss in the ring is above that level.
  bool was_untrained_after(std::int64_t updates) const { return fell_at_ > updates; }
  bool has_exploded() const;
  bool exploded_before_nans() const;
  bool is_half_way_back() const;  // From its highest level since the lowest, to that one.

  // After a rollback: the restored weights' count of updates, and any loss of theirs in a trial.
  void note_restored_updates(std::int64_t updates);
  void note_restored_loss(double loss);
  // Whether the trouble has gone on through the last rollback in a way that no rate explains.
  // Weights that had learned have not once beaten the untrained level since, or untrained ones
  // have not left it.
  bool is_data_at_fault() const;

  // Whether it has collapsed to the untrained level again and again, and has come down each time
  // with no rollback. So it does when sources take turns, and the model forgets each.
  bool keeps_collapsing() const { return keeps_collapsing_; }

  // The highest loss that is still at the untrained level.
  double top_of_untrained_level() const;

  // The latest losses are sound. Returns their level.
  double accept_level();

  void store(Archive& archive);

 private:
  static constexpr std::size_t kLatest = 8;

  struct Loss {
    std::int64_t update = 0;
    double value = 0;

    void store(Archive& archive);
  };

  // The weights that the last rollback restored, until a loss is below the untrained level.
  struct Restored {
    bool had_learned = false;
    bool have_done_worse_than_untrained = false;
  };

  void update_levels(std::int64_t update, double loss);
  void count_collapse(double level);
  std::vector<double> recent() const;
  std::vector<double> since_recent_peak() const;
  double bottom_of_untrained_level() const;
  double median_of_last(std::size_t count) const;  // Of the finite ones, or 0 if none is.

  std::array<Loss, kLatest> latest_{};  // A ring.
  // The losses before those in the ring. A checkpoint leaves them out, so a load makes them NaN.
  std::array<double, kLatest> earlier_{};
  std::size_t count_ = 0;
  std::optional<double> untrained_;      // The first finite loss.
  std::optional<std::int64_t> fell_at_;  // The update by which the loss was clearly below that.
  double highest_sound_ = 0;
  std::optional<double> lowest_;
  double highest_since_lowest_ = 0;

  // A checkpoint leaves these out too, and a resumed run learns them anew.
  FallFromPeak fall_;
  std::optional<double> lowest_since_collapse_;
  std::int64_t collapses_ = 0;  // Since the last rollback.
  bool keeps_collapsing_ = false;
  std::optional<Restored> restored_;
};

}  // namespace paceline
