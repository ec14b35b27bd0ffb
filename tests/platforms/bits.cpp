// Prints the exact rates, decisions and states of fixed cases, for comparison between builds.
// Each line is a case's name, a tab, and its values. The inputs come from integer arithmetic, so
// that they are the same everywhere.
//
// The core is built without fused multiply-add, but glibc's erfc uses it on aarch64. So a few
// values of probability_that_sequence_is_increasing differ there, by up to 2 units in the last
// place. A Trend's verdict could differ if its window is within rounding of the threshold.
#include <cmath>
#include <cstdio>
#include <paceline/paceline.hpp>
#include <random>

namespace {

using namespace paceline;

constexpr std::int64_t kSteps = 20'000;

void begin(const std::string& name) { std::printf("\n%s\t", name.c_str()); }

void put(std::monostate) { std::printf("none "); }
void put(bool value) { std::printf("%d ", value); }
void put(std::int64_t value) { std::printf("%lld ", static_cast<long long>(value)); }
void put(double value) { std::printf("%a ", std::isnan(value) ? std::fabs(value) : value); }
void put(const std::string& value) { std::printf("%s ", value.c_str()); }
void put(const Value& value);

template <class T>
void put(const std::vector<T>& values) {
  for (const T& value : values) put(value);
}

void put(const Value& value) {
  std::visit([](const auto& held) { put(held); }, value.data);
}

std::vector<Schedule> schedules() {
  std::vector<Schedule> all;
  for (Shape shape : {Shape::hold, Shape::linear, Shape::cosine, Shape::geometric, Shape::sqrt}) {
    all.push_back(piecewise({{0, 1e-7}, {777, 0.3}, {19'001, 3e-5}}, shape));
  }
  const Schedule cosine = all[2];
  all.insert(all.end(),
             {sgdr(0.1, 1e-4, 37), sgdr(0.1, 0, 10, 1.1, 0.97, true), sgdr(0.1, 0, 10.5, 1.001),
              repeat(cosine, 1000, 1.3, 0.9), chain({{0, cosine}, {5000.5, all[1]}}),
              cosine(step() * 0.7 + 3), 0.1 * step() + 0.3 * cosine - 1 / (step() + 7),
              power(0.9997, step()), power(step() + 1, -0.5), power(0.7, floor_divide(step(), 300)),
              logarithm(step() + 1.5), maximum(minimum(cosine, all[3]), 0.01)});
  return all;
}

void print_schedule(const Schedule& schedule) {
  std::vector<double> steps, rates(kSteps);
  for (std::int64_t i = 0; i < kSteps; ++i) steps.push_back(static_cast<double>(i));
  begin(schedule.text() + ", one by one");
  for (const double step : steps) put(schedule(step));
  begin(schedule.text() + ", as an array");
  schedule.evaluate(steps.data(), rates.data(), rates.size());
  put(rates);
}

// A noisy loss that falls, levels off, spikes, is NaN for a moment, and at last blows up.
std::vector<double> losses(std::uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<double> curve;
  for (std::int64_t i = 0; i < kSteps; ++i) {
    std::int64_t millionths = 50'000 + 400'000'000 / (std::min<std::int64_t>(i, 4000) + 100);
    for (int draw = 0; draw < 4; ++draw) millionths += random() % 10'000;
    if (i >= 12'000 && i < 12'020) millionths += 3'000'000;
    if (i >= 18'000) millionths += 5000 * (i - 18'000);
    curve.push_back(i == 15'000 ? NAN : static_cast<double>(millionths) / 1e6);
  }
  return curve;
}

// A kind with no default arguments needs a line here, or this does not compile.
template <class Kind>
Kind example() {
  if constexpr (std::is_same_v<Kind, Cut>) {
    return Cut(0.7);
  } else if constexpr (std::is_default_constructible_v<Kind>) {
    return Kind();
  } else {
    return Kind(300);
  }
}

template <class D>
void print_detector(D detector, std::uint32_t seed) {
  begin(detector.text() + " alone, curve " + std::to_string(seed));
  for (const double loss : losses(seed)) {
    if constexpr (std::is_same_v<D, Tiered>) {
      put(detector.update(loss, 0.1));
    } else {
      put(detector.update(loss));
    }
    if constexpr (std::is_same_v<D, Trend>) put(detector.slope());
  }
  put(detector.state());
}

void print_rule(const Rule& rule, std::uint32_t seed) {
  begin(rule.text() + ", curve " + std::to_string(seed));
  Controller controller(piecewise({{0, 0}, {100, 0.1}, {kSteps, 0.01}}, Shape::cosine), {rule});
  for (const double loss : losses(seed)) {
    const double rate = controller.advance(loss);
    if (controller.step() % 50 == 0) put(rate);
    if (const auto since = controller.take_rollback()) put(*since);
    if (controller.stopped()) break;
  }
  put(controller.state());  // It holds the events.
}

template <class D, class... A>
void print_rules(Kinds<A...>, std::uint32_t seed) {
  (print_rule(Rule(example<D>(), example<A>()), seed), ...);
}

template <class... D>
void print_detectors(Kinds<D...>, std::uint32_t seed) {
  (print_detector(example<D>(), seed), ...);
  (print_rules<D>(Actions{}, seed), ...);
}

void print_statistics(std::uint32_t seed) {
  const std::vector<double> curve = losses(seed);
  std::vector<double> probabilities;
  begin("dlib's counts, curve " + std::to_string(seed));
  for (auto first = curve.begin(); first < curve.begin() + 10'000; first += 20) {
    const std::vector<double> window(first, first + 200);
    put(static_cast<std::int64_t>(count_steps_without_decrease(window)));
    put(static_cast<std::int64_t>(count_steps_without_decrease_robust(window)));
    probabilities.push_back(probability_that_sequence_is_increasing(window));
  }
  begin("probabilities, curve " + std::to_string(seed));
  put(probabilities);
}

void print_search(std::uint32_t seed) {
  begin("auto, curve " + std::to_string(seed));
  Controller controller(PeakSearch(3000, std::nullopt));
  for (const double loss : losses(seed)) {
    put(controller.advance(loss));
    if (controller.stopped() || controller.step() == 3000) break;
  }
  put(controller.state());
}

}  // namespace

int main() {
  for (const Schedule& schedule : schedules()) print_schedule(schedule);
  for (std::uint32_t seed : {1, 2, 3}) {
    print_detectors(Detectors{}, seed);
    print_statistics(seed);
    print_search(seed);
  }
}
