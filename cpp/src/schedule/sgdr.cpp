// Cosine annealing with warm restarts (Loshchilov and Hutter, arXiv:1608.03983).
#include <algorithm>
#include <cmath>

#include "arguments.hpp"
#include "inlining.hpp"
#include "schedule/cycles.hpp"
#include "schedule/kernels.hpp"

namespace paceline {
namespace {

class Sgdr final : public Node {
 public:
  Sgdr(double high, double low, double period, double growth, double peak_decay, bool inclusive)
      : high_(checked_finite("sgdr: high", high)),
        low_(checked_finite("sgdr: low", low)),
        period_(checked_positive("sgdr: period", period)),
        growth_(checked_at_least("sgdr: growth", growth, 1)),
        peak_decay_(checked_at_least("sgdr: peak_decay", peak_decay, 0)),
        pause_(inclusive ? 1 : 0),
        cycles_(period_, growth_, pause_) {
    if (high < low) refuse("sgdr: high", "be at least low (" + number_text(low) + ")", high);
    for (std::size_t k = 0; k < cycles_.listed(); ++k) {
      listed_.push_back(descent(cycles_.listed_cycle(k)));
    }
  }

  double at(double step) const override {
    const std::size_t k = cycles_.find_listed(step);
    // Every descent is a cosine, so the shape need not be looked up.
    return k < cycles_.listed() ? listed_[k].cosine_at(step) : solved_at(step);
  }

  void fill(const double* steps, double* out, std::size_t count, double*) const override {
    for (std::size_t i = 0; i < count;) {
      const std::size_t k = cycles_.find_listed(steps[i]);
      const bool listed = k < cycles_.listed();
      const Cycle cycle = listed ? cycles_.listed_cycle(k) : cycles_.solve(steps[i]);
      const std::size_t most = cycle.is_distinct() ? count - i : 1;
      i += fill_run(listed ? listed_[k] : descent(cycle), cycle.start, cycle.end, steps + i,
                    out + i, most);
    }
  }

  void write(std::string& text) const override {
    text += "sgdr(" + number_text(high_) + ", " + number_text(low_) + ", " + number_text(period_) +
            option_text("growth", growth_, 2) + option_text("peak_decay", peak_decay_, 1) +
            (pause_ > 0 ? ", inclusive=True)" : ")");
  }

 private:
  PACELINE_NOINLINE double solved_at(double step) const {
    return descent(cycles_.solve(step)).at(step);
  }

  Segment descent(const Cycle& cycle) const {
    const double decayed = peak_decay_ == 1 ? high_ : high_ * std::pow(peak_decay_, cycle.number);
    const double peak = std::max(low_, decayed);
    return {{cycle.start, peak}, {cycle.end - pause_, low_}, Shape::cosine};
  }

  double high_, low_, period_, growth_, peak_decay_, pause_;
  Cycles cycles_;
  std::vector<Segment> listed_;
};

}  // namespace

Schedule sgdr(double high, double low, double period, double growth, double peak_decay,
              bool inclusive) {
  return make_schedule<Sgdr>(high, low, period, growth, peak_decay, inclusive);
}

}  // namespace paceline
