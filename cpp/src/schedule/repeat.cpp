#include <cmath>

#include "arguments.hpp"
#include "schedule/cycles.hpp"
#include "schedule/kernels.hpp"

namespace paceline {
namespace {

double raised(double base, double exponent) { return base == 1 ? 1 : std::pow(base, exponent); }

class Repeat final : public Node {
 public:
  Repeat(const Schedule& cycle, double period, double growth, double gain)
      : cycle_(cycle),
        period_(checked_positive("repeat: period", period)),
        growth_(checked_at_least("repeat: growth", growth, 1)),
        gain_(checked_at_least("repeat: gain", gain, 0)),
        cycles_(period_, growth_, 0) {
    count_child(cycle);
  }

  double at(double step) const override {
    const Cycle cycle = cycles_.find(step);
    const double inner = (step - cycle.start) / raised(growth_, cycle.number);
    return cycle_.node().at(inner) * raised(gain_, cycle.number);
  }

  void fill(const double* steps, double* out, std::size_t count, double* scratch) const override {
    for (std::size_t i = 0; i < count;) {
      const Cycle cycle = cycles_.find(steps[i]);
      const std::size_t most = cycle.is_distinct() ? count - i : 1;
      const std::size_t run = run_length(steps + i, most, cycle.start, cycle.end);
      const double stretch = raised(growth_, cycle.number), gain = raised(gain_, cycle.number);
      for (std::size_t j = 0; j < run; ++j) scratch[j] = (steps[i + j] - cycle.start) / stretch;
      cycle_.node().fill(scratch, out + i, run, scratch + kBlock);
      for (std::size_t j = 0; j < run; ++j) out[i + j] *= gain;
      i += run;
    }
  }

  void write(std::string& text) const override {
    text += "repeat(";
    write_argument(cycle_, text);
    text += ", " + number_text(period_) + option_text("growth", growth_, 1) +
            option_text("gain", gain_, 1) + ")";
  }

 private:
  Schedule cycle_;
  double period_, growth_, gain_;
  Cycles cycles_;
};

}  // namespace

Schedule repeat(const Schedule& cycle, double period, double growth, double gain) {
  return make_schedule<Repeat>(cycle, period, growth, gain);
}

}  // namespace paceline
