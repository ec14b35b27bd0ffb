#include "paceline/control/rate_state.hpp"

#include "arguments.hpp"
#include "schedule/node.hpp"

namespace paceline {
namespace {

constexpr double kMaxScale = 1e6;

template <class Tuple, class Visit>
void for_each(Tuple& effects, Visit visit) {
  std::apply([&](auto&... effect) { (visit(effect), ...); }, effects);
}

// The samples grow ever further apart, by a ratio that no cycle keeps in time with.
double highest_from(const Schedule& schedule, std::int64_t step) {
  const auto start = static_cast<double>(step);
  double highest = schedule.node().at(start);
  for (double ahead = 1; ahead < 1e4 * std::max(start, 1e3); ahead = std::ceil(ahead * 1.0183)) {
    const double value = schedule.node().at(start + ahead);
    if (value > highest && value < kInfinity) highest = value;
  }
  return highest;
}

struct StoredEffects {
  Effects& effects;
  Value& guard;

  // An action that is newer than the state has had no effect.
  template <class... Each>
  void store_each(Archive& archive, Kinds<Each...>) {
    ((archive.loading() && !archive.has(Each::kName)
          ? void()
          : archive.field(Each::kName, std::get<typename Each::Effect>(effects))),
     ...);
  }

  void store(Archive& archive) {
    archive.require(archive.has(Cut::kName) && archive.has(Stop::kName), Cut::kName, "be there");
    store_each(archive, Actions{});
    if (!archive.loading() || archive.has("guard")) archive.field("guard", guard);
  }
};

}  // namespace

void Overrides::store(Archive& archive) {
  archive.finite("rate", rate);
  archive.count("anneal", anneal);
  archive.field("stop", stop);
  archive.finite("scale", scale);
  archive.count("rewarm", rewarm);
  archive.require(scale.value_or(1) > 0 && scale.value_or(1) <= kMaxScale, "scale", "be in range");
}

RateState::RateState(Schedule schedule)
    : schedule_(std::move(schedule)), scheduled_(schedule_(0.0)), rate_(scheduled_) {}

double RateState::steered(double rate, std::int64_t step) const {
  for_each(effects_, [&](const auto& effect) { rate = effect.scaled(rate, step); });
  if (pin_) rate = *pin_;
  for_each(effects_, [&](const auto& effect) { rate = effect.replaced(rate, step); });
  return rate;
}

void RateState::update_rate() {
  double rate = steered_rate();
  if (overrides_.scale) rate = std::min(rate * *overrides_.scale, kLargest);
  if (cooling_from_) rate = std::min(rate, *cooling_from_ * cooling_share_);
  has_risen_ |= is_rise(rate_, rate);
  rate_ = rate;
}

bool RateState::is_about_to_rise() const {
  return is_rise(steered_rate(),
                 steered(schedule_.node().at(static_cast<double>(step_ + 1)), step_ + 1));
}

double RateState::highest_ahead() const { return highest_from(schedule_, step_); }

double RateState::peak() const { return highest_from(schedule_, 0); }

double RateState::rate_for(const Schedule& own) const {
  // While the rate is held, the groups keep the proportions that they had when that began.
  std::optional<std::int64_t> held = pin_ ? std::optional(pinned_at_) : std::nullopt;
  for_each(effects_, [&](const auto& effect) {
    if (const auto since = effect.holds_since()) held = std::min(*since, held.value_or(*since));
  });
  const std::int64_t step = held.value_or(step_);
  const double planned = schedule_(static_cast<double>(step)), value = checked_value(own, step);
  if (planned > 0) return rate_ == planned ? value : value * (rate_ / planned);
  if (held) {
    const double peak = highest_from(schedule_, 0);
    return peak > 0 ? highest_from(own, 0) * (rate_ / peak) : rate_;
  }
  // A rate of 0 shows no proportion, so the effects are applied to the group's own value.
  return steered(value, step) * overrides_.scale.value_or(1) * cooling_share_;
}

double RateState::checked_value(const Schedule& schedule, std::int64_t step) const {
  const double value = schedule(static_cast<double>(step));
  if (value >= 0 || !refuses_negative_) return value;
  // "0.1 - step * 1e-3" is meant to reach 0, and may miss it by its rounding.
  if (value > -1e-12 * std::fabs(schedule.node().at(0))) return 0;
  refuse("the learning rate at step " + std::to_string(step),
         "not be negative (maximum(..., 0) holds it at 0)", value);
}

void RateState::refuse_negative_rates() {
  refuses_negative_ = true;
  scheduled_ = checked_value(schedule_, step_);
}

void RateState::move_to(std::int64_t step) {
  if (step > kMaxCount) refuse("step", "be at most 2^53", std::to_string(step));
  scheduled_ = checked_value(schedule_, step);
  step_ = step;
  update_rate();
  is_moving_ = true;
  for_each(effects_, [&](auto& effect) { effect.moved(*this); });
  is_moving_ = false;
}

void RateState::replan(Schedule schedule, std::string_view event, const Cause& cause) {
  scheduled_ = checked_value(schedule, step_);
  schedule_ = std::move(schedule);
  event.empty() ? update_rate() : record(event, cause);
}

void RateState::pin(std::optional<double> rate) {
  if (rate) rate = checked_at_least("pin: rate", *rate, 0);
  overrides_.rate.reset();  // So that removing a control file's line does not lift this pin.
  set_pin(rate);
}

void RateState::set_pin(std::optional<double> rate) {
  if (rate == pin_) return;
  if (!pin_ || !rate) pinned_at_ = rate ? step_ : 0;
  pin_ = rate;
  record("pin", {{}, rate, {}});
}

void RateState::apply_overrides(const Overrides& overrides) {
  if (overrides.rate) checked_at_least("learning_rate", *overrides.rate, 0);
  if (overrides.scale)
    checked_within("scale", checked_positive("scale", *overrides.scale), 0, kMaxScale);
  const Anneal anneal(overrides.anneal.value_or(1));
  const Rewarm rewarm(overrides.rewarm.value_or(1));

  const Overrides before = overrides_;
  overrides_.rate = overrides.rate;
  if (overrides.rate || before.rate) set_pin(overrides.rate);
  overrides_.scale = overrides.scale;
  if (overrides.scale != before.scale) record("scale", {{}, overrides.scale, {}});
  overrides_.rewarm = overrides.rewarm;
  if (overrides.rewarm && overrides.rewarm != before.rewarm) rewarm.perform(*this, {});
  overrides_.anneal = overrides.anneal;
  Anneal::Effect& annealing = effect<Anneal>();
  if (before.anneal && !overrides.anneal && (annealing.needs_order || !annealing.start)) {
    annealing = {};
    update_rate();
  }
  if (overrides.anneal && overrides.anneal != before.anneal) anneal.perform(*this, {});
  const bool was_stopped = stopped();
  overrides_.stop = overrides.stop;
  if (overrides.stop && !was_stopped) record("stop", {});
}

void RateState::cool_down(double share) {
  cooling_share_ = std::min(cooling_share_, checked_within("the share left", share, 0, 1));
  const bool begins = !cooling_from_ && rate_ > 0;
  if (begins) cooling_from_ = rate_;
  begins ? record("deadline", {}) : update_rate();
  if (cooling_share_ > 0 || is_out_of_time_) return;
  if (!stopped()) record("stop", {});
  is_out_of_time_ = true;
}

void RateState::record(std::string_view kind, const Cause& cause) {
  const double old_rate = rate_;
  update_rate();
  events.add({step_, std::string(kind), std::string(cause.metric), cause.value, old_rate, rate_});
}

void RateState::notify(std::string warning) {
  if (notices.size() < 100) notices.push_back(std::move(warning));  // Nobody may be reading them.
}

void RateState::store(Archive& archive, Value& guard) {
  StoredEffects effects{effects_, guard};
  Value rows = archive.loading() ? Value{} : events.rows();
  archive.count("step", step_);
  archive.finite("rate", rate_);
  archive.finite("pin", pin_);
  archive.require(pin_.value_or(0) >= 0, "pin", "be at least 0");
  archive.count("pinned_at", pinned_at_);
  archive.field("orders", overrides_);
  archive.field("effects", effects);
  archive.field("events", rows);
  if (archive.loading()) events.load_rows(rows);
}

void RateState::resume(std::optional<PlanChange> change) {
  if (change) for_each(effects_, [&](auto& effect) { effect.plan_changed(*this, *change); });
  scheduled_ = checked_value(schedule_, step_);
  update_rate();
}

}  // namespace paceline
