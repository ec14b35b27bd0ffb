// The moments of a Ring's values without the highest of them, as dlib's robust test leaves them
// out.
//
// What it gives depends on the ring alone. All else here is about when the work is done:
//
// - On a falling loss nothing asks, so a small window sleeps, and is rebuilt when it is next asked.
//   A large one never sleeps, which keeps its worst update short.
// - Where the quantile goes to and fro across many equal values, a summary is kept for each side.
#pragma once

#include <optional>

#include "paceline/stats/moments.hpp"
#include "paceline/stats/ring_summary.hpp"

namespace paceline::detail {

class TrimmedWindow {
 public:
  TrimmedWindow(std::size_t capacity, double trim);

  // To be called after each ring.push(value).
  void pushed(const Ring& ring, double value) {
    if (is_awake_) keep_up(ring, value);
  }

  bool is_awake() const { return is_awake_; }  // If not, pushed() may be left out.

  Moments kept(const Ring& ring);  // Requires a full ring.
  void clear(const Ring& ring);    // To be called before ring.clear().

 private:
  static constexpr std::size_t kLargestToSleep = 4096;  // Rebuilding it takes some 30 microseconds.
  static constexpr double kManyTies = 64;

  void keep_up(const Ring& ring, double value);
  void wake(const Ring& ring);
  Moments settled(const Ring& ring);
  void slide(const Ring& ring);

  // Whether it keeps the lowest must_keep_ values and their ties, and no others.
  bool is_right(const TrimmedMoments& whole) const {
    return whole.kept.count >= must_keep_ &&
           whole.kept.count - static_cast<double>(whole.ties) < must_keep_;
  }

  double trim_, must_keep_;
  bool may_sleep_, is_awake_;
  std::size_t unasked_ = 0, other_unused_ = 0;
  RingSummary<KeepUpTo> summary_;
  std::optional<RingSummary<KeepUpTo>> other_side_;
};

}  // namespace paceline::detail
