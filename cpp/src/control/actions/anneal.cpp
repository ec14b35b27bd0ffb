#include "arguments.hpp"
#include "paceline/control/rate_state.hpp"
#include "schedule/segment.hpp"

namespace paceline {

Anneal::Anneal(std::int64_t steps, Shape shape, double to)
    : steps_(checked_count("Anneal: steps", steps, 1)),
      shape_(shape),
      to_(checked_within("Anneal: to", checked_at_least("Anneal: to", to, 0), 0, kLargest)) {
  if (shape == Shape::geometric && to == 0) {
    refuse("Anneal: shape", "be able to reach 0, unless to= is above it", "'geometric'");
  }
}

bool Anneal::perform(RateState& run, const Cause& cause) const {
  Effect& effect = run.effect<Anneal>();
  if (effect.steps > 0) return false;
  effect.steps = steps_;
  effect.shape = shape_;
  effect.to = to_;
  const bool is_too_early = run.steered_rate() == 0 || run.step() == 0;
  if (!(is_too_early && run.is_about_to_rise())) effect.go_on(run, cause);
  return true;
}

void Anneal::Effect::go_on(RateState& run, const Cause& cause) {
  if (start) {
    if (run.step() - *start >= steps) Stop().perform(run, cause);
  } else if (run.steered_rate() == 0) {
    if (run.highest_ahead() <= 0) Stop().perform(run, cause);  // There is nothing to cool down.
  } else if (!run.is_moving() || !run.is_about_to_rise()) {
    from_rate = run.steered_rate();
    start = run.step();
    run.record("anneal", cause);
  }
}

double Anneal::Effect::at(std::int64_t step) const {
  if (step - *start >= steps) return to;
  const auto done = static_cast<double>(std::max<std::int64_t>(step - *start, 0));
  const bool has_ratio = from_rate > 0 && std::isnormal(to / from_rate);
  const Shape drawn = shape == Shape::geometric && !has_ratio ? Shape::linear : shape;
  return Segment({0, from_rate}, {static_cast<double>(steps), to}, drawn).at(done);
}

void Anneal::Effect::plan_changed(RateState& run, PlanChange change) {
  const bool is_over = start && run.step() - *start >= steps;
  if (!change.schedule) {
    run.effect<Stop>().stopped |= is_over;
  } else if (steps > 0 && run.overrides().anneal && !is_over) {
    needs_order = true;
  } else {
    *this = {};
  }
}

void Anneal::Effect::store(Archive& archive) {
  std::string shape_name(name_of(shape));
  archive.count("steps", steps);
  archive.field("shape", shape_name);
  shape = shape_named(shape_name, "state: the anneal's shape");
  archive.within("to", to, 0, kLargest);
  archive.count("start", start);
  archive.finite("from_rate", from_rate);
  archive.field("needs_order", needs_order);
  archive.require(steps > 0 || !start, "steps", "be at least 1");
}

}  // namespace paceline
