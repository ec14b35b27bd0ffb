#include "paceline/stats/trimmed_window.hpp"

#include <cmath>

#include "inlining.hpp"
#include "paceline/stats/line_fit.hpp"
#include "stats/select.hpp"

namespace paceline::detail {

TrimmedWindow::TrimmedWindow(std::size_t capacity, double trim)
    : trim_(trim),
      must_keep_(kept_count(static_cast<double>(capacity), trim)),
      may_sleep_(capacity <= kLargestToSleep),
      is_awake_(!may_sleep_),
      summary_(capacity) {}

PACELINE_FLATTEN PACELINE_NOINLINE void TrimmedWindow::keep_up(const Ring& ring, double value) {
  // By now, keeping up has cost about as much as a rebuild would.
  if (may_sleep_ && ++unasked_ > 8 + ring.capacity() / 8) {
    is_awake_ = false;
    return other_side_.reset();
  }
  summary_.pushed(ring, value);
  if (other_side_) {
    other_side_->pushed(ring, value);
    if (++other_unused_ > ring.capacity()) other_side_.reset();
  }
  if (may_sleep_) return;
  if (!ring.full() || ring.head() == 0)
    must_keep_ = kept_count(static_cast<double>(ring.size()), trim_);
  settled(ring);
}

PACELINE_FLATTEN PACELINE_NOINLINE Moments TrimmedWindow::kept(const Ring& ring) {
  if (!is_awake_) wake(ring);
  unasked_ = 0;
  return settled(ring);
}

void TrimmedWindow::clear(const Ring& ring) {
  if (!may_sleep_) summary_.clear(ring);
  is_awake_ = !may_sleep_;
  other_side_.reset();
}

PACELINE_NOINLINE void TrimmedWindow::wake(const Ring& ring) {
  summary_.rebuild({value_at_rank(ring.in_order(), static_cast<std::size_t>(must_keep_) - 1)},
                   ring);
  is_awake_ = true;
}

Moments TrimmedWindow::settled(const Ring& ring) {
  if (!is_right(summary_.whole(ring))) slide(ring);
  return summary_.whole(ring).kept;
}

PACELINE_FLATTEN PACELINE_NOINLINE void TrimmedWindow::slide(const Ring& ring) {
  if (other_side_ && is_right(other_side_->whole(ring))) {
    std::swap(summary_, *other_side_);
    other_unused_ = 0;
    return;
  }
  TrimmedMoments whole = summary_.whole(ring);
  const KeepUpTo before = summary_.summariser();
  const double count_before = whole.kept.count;
  do {
    const bool keeps_too_few = whole.kept.count < must_keep_;
    summary_.switch_to(
        {keeps_too_few ? whole.lowest_dropped : std::nextafter(whole.highest_kept, -HUGE_VAL)},
        ring);
    whole = summary_.whole(ring);
  } while (!is_right(whole));
  if (std::fabs(whole.kept.count - count_before) >
      kManyTies + static_cast<double>(ring.capacity() / 1024)) {
    other_side_ = summary_;
    other_side_->switch_to(before, ring);
    other_unused_ = 0;
  }
}

}  // namespace paceline::detail
