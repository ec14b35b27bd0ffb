#include "paceline/detectors/trend.hpp"

#include <cmath>

#include "arguments.hpp"
#include "inlining.hpp"
#include "paceline/stats/counts.hpp"
#include "vectorised.hpp"

namespace paceline {

using detail::LineFit;
using detail::Moments;
using detail::Walk;

Trend::Trend(std::int64_t window, double confidence, double trim, Mode mode)
    : confidence_(confidence),
      z_squared_(detail::squared_z("Trend: confidence", confidence)),
      trim_(checked_within("Trend: trim", trim, 0, 1)),
      mode_(mode),
      ring_(static_cast<std::size_t>(checked_count("Trend: window", window, 3, kMaxWindow))),
      plain_(ring_.capacity()),
      trimmed_(ring_.capacity(), trim_),
      plain_fit_(static_cast<double>(window)),
      robust_fit_(plain_fit_) {}

PACELINE_FLATTEN bool Trend::update(double value) {
  if (skips(value)) return false;
  value *= sign_of(mode_);
  ring_.push(value);
  plain_.pushed(ring_, value);
  trimmed_.pushed(ring_, value);
  // A count equals the window exactly when the fit of the whole window is undecided.
  // The walk is from the newest value back, so a falling loss is a rising line.
  return ring_.full() && !plain_fit_.rises(plain_.whole(ring_), Walk::from_last, z_squared_) &&
         is_undecided_when_trimmed();
}

void Trend::scan(const double* values, bool* verdicts, std::size_t count) {
  vectorised([&] {
    for (std::size_t i = 0; i < count;) {
      const std::size_t taken = scan_batch(values + i, verdicts + i, count - i);
      if (taken == 0) verdicts[i] = update(values[i]);
      i += std::max<std::size_t>(taken, 1);
    }
  });
}

// Takes as many values as it can fit side by side, which may be none. The sums are update()'s own.
std::size_t Trend::scan_batch(const double* values, bool* verdicts, std::size_t most) {
  constexpr std::size_t kBatch = 128;
  const std::size_t count = plain_.in_whole_blocks(ring_, std::min(most, kBatch));
  double batch[kBatch];
  std::size_t finite = 0;
  for (std::size_t i = 0; i < count; ++i) {
    batch[i] = values[i] * sign_of(mode_);
    finite += batch[i] - batch[i] == 0;
  }
  if (count == 0 || finite < count) return 0;

  detail::MomentsColumns<kBatch + 1> oldest, newest;
  plain_.will_push(ring_, batch, count, oldest, newest);
  std::size_t falls[kBatch], falling = 0;  // As wide as a double, so that the loop vectorises.
  for (std::size_t i = 0; i < count; ++i) {
    falls[i] = plain_fit_.rises(join(oldest[i + 1], newest[i + 1]), Walk::from_last, z_squared_);
    falling += falls[i];
  }

  if (falling == count && !trimmed_.is_awake()) {
    ring_.push(batch, count);
    std::fill_n(verdicts, count, false);
    return count;
  }
  for (std::size_t i = 0; i < count; ++i) {
    ring_.push(batch[i]);
    trimmed_.pushed(ring_, batch[i]);
    verdicts[i] = !falls[i] && is_undecided_when_trimmed();
  }
  return count;
}

bool Trend::is_undecided_when_trimmed() {
  const Moments kept = trimmed_.kept(ring_);
  if (kept.count < 3) return false;
  if (kept.count != robust_fit_.count()) robust_fit_ = LineFit(kept.count);
  return !robust_fit_.rises(kept, Walk::from_last, z_squared_);
}

std::size_t Trend::steps_without_decrease(bool robust) const {
  return robust ? count_steps_without_decrease_robust(ring_.in_order(), confidence_, trim_)
                : count_steps_without_decrease(ring_.in_order(), confidence_);
}

double Trend::slope() const {
  const Moments all = plain_.whole(ring_);
  const double n = all.count;
  if (n < 2) return 0;
  return sign_of(mode_) * (all.ranked - 0.5 * (n - 1) * all.sum) * 12 / ((n * n - 1) * n);
}

double Trend::probability_of_decrease() const {
  const Moments all = plain_.whole(ring_);
  return all.count < 3 ? 0.5 : LineFit(all.count).probability_of_rise(all, Walk::from_last);
}

void Trend::restart() {
  plain_.clear(ring_);
  trimmed_.clear(ring_);
  ring_.clear();
}

Finding Trend::feed(const Observation& seen) {
  return update(seen.value) ? Finding{true, seen.first_of(values_needed())} : Finding{};
}

void Trend::store(Archive& archive) {
  std::vector<double> values = ring_.in_order(sign_of(mode_));
  // The head of a full ring decides how the sums are grouped, and so their last bits.
  std::int64_t head = ring_.full() ? static_cast<std::int64_t>(ring_.head()) : 0;
  archive.finite("values", values, window());
  archive.count("head", head, values.size() == window() ? values_needed() - 1 : 0);
  store_skipped(archive);
  if (!archive.loading()) return;
  restart();
  for (std::size_t i = 0; i < static_cast<std::size_t>(head); ++i) update(values[i]);
  for (const double value : values) update(value);
}

}  // namespace paceline
