#include "paceline/plateau/detector.hpp"

#include "arguments.hpp"

namespace paceline {

std::string_view name_of(Mode mode) { return mode == Mode::min ? "min" : "max"; }

Mode mode_named(std::string_view name, std::string_view what) {
  if (name == "min") return Mode::min;
  if (name == "max") return Mode::max;
  refuse(what, "be 'min' or 'max'", quoted_text(name));
}

void Detector::reset() {
  restart();
  skipped_ = 0;
}

DetectorState Detector::state() const {
  DetectorState state;
  save_to(state);
  state.skipped = skipped_;
  return state;
}

void Detector::load(const DetectorState& state) {
  checked_count("state: the number of values", static_cast<std::int64_t>(state.values.size()), 0,
                static_cast<std::int64_t>(capacity()));
  for (const double value : state.values) checked_finite("state: each of values", value);
  checked_count("state: count", state.count, 0);
  checked_count("state: skipped", state.skipped, 0);
  load_from(state);
  skipped_ = state.skipped;
}

}  // namespace paceline
