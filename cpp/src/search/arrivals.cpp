#include "paceline/search/arrivals.hpp"

#include <algorithm>

#include "search/shared.hpp"

namespace paceline {

void Arrivals::add(std::int64_t step, std::int64_t now) {
  // After a seek to an earlier step, the spacing is measured afresh. The lag is kept.
  if (count_ == 0 || step < last_step_) {
    count_ = 0;
    first_step_ = step;
  }
  count_ = std::min(count_ + 1, kMaxCount);
  last_step_ = step;
  lag_ = std::max(lag_, now - step);
}

double Arrivals::spacing() const {
  if (last_step_ <= first_step_ || count_ <= 1) return 1;
  return as_double(last_step_ - first_step_) / as_double(count_ - 1);
}

void Arrivals::store(Archive& archive) {
  archive.count("count", count_);
  archive.count("last", last_step_);
  archive.count("first", first_step_, last_step_);
  archive.count("lag", lag_);
}

}  // namespace paceline
