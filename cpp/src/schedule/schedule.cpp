#include "paceline/schedule/schedule.hpp"

#include <algorithm>
#include <cmath>

#include "arguments.hpp"
#include "inlining.hpp"
#include "schedule/kernels.hpp"
#include "schedule/node.hpp"

namespace paceline {
namespace {

[[noreturn]] PACELINE_NOINLINE void refuse_step(double step) {
  refuse("step", "be finite and not negative", step);
}

[[noreturn]] PACELINE_NOINLINE void refuse_result(double step, double value) {
  refuse("the schedule's value at step " + number_text(step), "be finite", value);
}

template <class Step>
void evaluate_blocks(const Node& node, const Step* steps, double* out, std::size_t count) {
  // Aligned to a cache line, which a vector of AVX-512 fills.
  std::vector<double> memory((node.depth() + 1) * kBlock + 8);
  // Steps are checked in a private copy, so a thread that changes them cannot do harm.
  double* const block =
      memory.data() + (-reinterpret_cast<std::uintptr_t>(memory.data()) % 64) / sizeof(double);
  for (std::size_t done = 0; done < count; done += kBlock) {
    const std::size_t size = std::min(kBlock, count - done);
    if (!load_steps(steps + done, block, size)) {
      refuse_step(block[count_leading_within(block, size, 0, kInfinity)]);
    }
    double* const values = out + done;
    node.fill(block, values, size, block + kBlock);
    if (node.is_always_finite()) continue;
    const std::size_t finite =
        count_leading_within(values, size, std::numeric_limits<double>::lowest(), kInfinity);
    if (finite < size) refuse_result(block[finite], values[finite]);
  }
}

}  // namespace

Schedule::Schedule(double value) : Schedule(constant(value)) {}

double Schedule::operator()(double step) const {
  if (!(step >= 0 && step < kInfinity)) refuse_step(step);
  const double value = node_->at(step + 0.0);
  if (!std::isfinite(value)) refuse_result(step, value);
  return value;
}

void Schedule::evaluate(const double* steps, double* out, std::size_t count) const {
  evaluate_blocks(*node_, steps, out, count);
}

void Schedule::evaluate(const std::int64_t* steps, double* out, std::size_t count) const {
  evaluate_blocks(*node_, steps, out, count);
}

std::string Schedule::text() const {
  std::string text;
  node_->write(text);
  return text;
}

Schedule Schedule::with_mistake(std::string note) const {
  Schedule noted = *this;
  noted.mistake_ = std::make_shared<const std::string>(std::move(note));
  return noted;
}

const std::shared_ptr<const std::string>& Schedule::mistake() const {
  return mistake_ ? mistake_ : node_->mistake();
}

bool Schedule::operator==(const Schedule& other) const {
  return node_ == other.node_ || text() == other.text();
}

}  // namespace paceline
