#include "arguments.hpp"
#include "schedule/intervals.hpp"
#include "schedule/kernels.hpp"

namespace paceline {
namespace {

std::vector<double> checked_starts(const std::vector<Stage>& stages) {
  if (stages.empty()) refuse("chain: stages", "hold at least one stage", "none");
  std::vector<double> starts;
  for (const Stage& stage : stages) {
    const double start = checked_finite("chain: each start", stage.start);
    if (starts.empty() && start != 0) refuse("chain: the first start", "be 0", start);
    if (!starts.empty() && start < starts.back()) {
      refuse("chain: starts", "be in order",
             number_text(starts.back()) + " then " + number_text(start));
    }
    starts.push_back(start);
  }
  return starts;
}

class Chain final : public Node {
 public:
  explicit Chain(const std::vector<Stage>& stages) : intervals_(checked_starts(stages)) {
    for (const Stage& stage : stages) {
      count_child(stage.schedule);
      stages_.push_back(stage.schedule);
    }
  }

  double at(double step) const override {
    const std::size_t k = intervals_.find(step);
    return stages_[k].node().at(step - intervals_.start(k));
  }

  void fill(const double* steps, double* out, std::size_t count, double* scratch) const override {
    for (std::size_t i = 0; i < count;) {
      const std::size_t k = intervals_.find(steps[i]);
      const double start = intervals_.start(k);
      const std::size_t run = run_length(steps + i, count - i, start, intervals_.end(k));
      for (std::size_t j = 0; j < run; ++j) scratch[j] = steps[i + j] - start;
      stages_[k].node().fill(scratch, out + i, run, scratch + kBlock);
      i += run;
    }
  }

  void write(std::string& text) const override {
    for (std::size_t k = 0; k < stages_.size(); ++k) {
      text += (k ? "), (" : "chain([(") + number_text(intervals_.start(k)) + ", ";
      write_argument(stages_[k], text);
    }
    text += ")])";
  }

 private:
  Intervals<EvenBuckets> intervals_;
  std::vector<Schedule> stages_;
};

}  // namespace

Schedule chain(std::vector<Stage> stages) { return make_schedule<Chain>(stages); }

}  // namespace paceline
