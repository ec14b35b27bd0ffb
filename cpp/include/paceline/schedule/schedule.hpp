// Schedules: immutable functions of the step. Copies are cheap, and threads may share one.
// Everything here throws std::invalid_argument for a bad argument, and names it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "paceline/schedule/shape.hpp"

namespace paceline {

inline constexpr std::size_t kMaxDepth = 100;
inline constexpr std::size_t kMaxNodes = 10'000;  // A part that is used twice counts twice.
inline constexpr std::size_t kMaxKnots = 100'000;

class Node;

class Schedule {
 public:
  Schedule(double value);  // Implicit: a number is a constant schedule.
  explicit Schedule(std::shared_ptr<const Node> node) : node_(std::move(node)) {}

  // Requires a finite step that is not negative. Guarantees a finite result, or throws.
  double operator()(double step) const;

  // This schedule, read at the steps that `inner` gives. A step below 0 reads as 0.
  Schedule operator()(const Schedule& inner) const;

  // out[i] = (*this)(steps[i]), to the bit. `out` may be `steps` itself.
  void evaluate(const double* steps, double* out, std::size_t count) const;
  void evaluate(const std::int64_t* steps, double* out, std::size_t count) const;

  // The expression that builds this schedule. Schedules are equal when their texts are.
  std::string text() const;
  bool operator==(const Schedule& other) const;

  // The same schedule, with a note that it was probably built by mistake. Every schedule that is
  // built from it has the note too. The note is not part of the text, and changes no value.
  Schedule with_mistake(std::string note) const;

  // The note on this schedule or on one of its parts, or null.
  const std::shared_ptr<const std::string>& mistake() const;

  const Node& node() const { return *node_; }

 private:
  std::shared_ptr<const Node> node_;
  std::shared_ptr<const std::string> mistake_;
};

struct Knot {
  double step;
  double value;
};

struct Stage {
  double start;
  Schedule schedule;
};

Schedule step();
Schedule constant(double value);

Schedule operator+(const Schedule& a, const Schedule& b);
Schedule operator-(const Schedule& a, const Schedule& b);
Schedule operator*(const Schedule& a, const Schedule& b);
Schedule operator/(const Schedule& a, const Schedule& b);
Schedule floor_divide(const Schedule& a, const Schedule& b);  // Python's `//`.
Schedule power(const Schedule& a, const Schedule& b);
Schedule minimum(const Schedule& a, const Schedule& b);
Schedule maximum(const Schedule& a, const Schedule& b);
Schedule logarithm(const Schedule& a);  // The natural one.

// Flat before the first knot and after the last. Two knots on one step are a jump.
Schedule piecewise(std::vector<Knot> points, Shape shape = Shape::linear);
Schedule piecewise(std::vector<Knot> points, std::vector<Shape> one_shape_per_segment);

// Each stage counts steps from its own start. The first start is 0.
Schedule chain(std::vector<Stage> stages);

// Cycle k is `cycle` over 0..period, stretched by growth^k and multiplied by gain^k.
Schedule repeat(const Schedule& cycle, double period, double growth = 1, double gain = 1);

// Cosine with warm restarts. Cycle k lasts period * growth^k, and one step more if `inclusive`.
Schedule sgdr(double high, double low, double period, double growth = 2, double peak_decay = 1,
              bool inclusive = false);

// The instructions that `evaluate` uses in this process: "avx512", "avx2" or "portable".
std::string_view instruction_set();

}  // namespace paceline
