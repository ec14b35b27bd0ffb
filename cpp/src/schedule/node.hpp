// The tree behind a Schedule.
#pragma once

#include <cstddef>
#include <limits>
#include <string>

#include "paceline/schedule/schedule.hpp"

namespace paceline {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Arrays are evaluated this many steps at a time, so that every temporary stays in the cache.
inline constexpr std::size_t kBlock = 512;

// How tightly a node's text binds, in Python's order.
enum class Binding { sum, product, sign, power, atom };

class Node {
 public:
  virtual ~Node() = default;

  // Steps are finite and not negative. Results may be anything.
  virtual double at(double step) const = 0;

  // at() for up to kBlock steps. `scratch` has one block for each level of depth(), and the three
  // arrays do not overlap.
  virtual void fill(const double* steps, double* out, std::size_t count, double* scratch) const = 0;

  virtual void write(std::string& text) const = 0;
  virtual Binding binding() const { return Binding::atom; }

  virtual bool is_always_finite() const { return false; }

  // The value, if this node is a constant.
  virtual const double* number() const { return nullptr; }

  std::size_t depth() const { return depth_; }

  // The first child's Schedule::mistake() that is not null.
  const std::shared_ptr<const std::string>& mistake() const { return mistake_; }

 protected:
  // Each adds to the size of this tree, and refuses one past the limits.
  void count_child(const Schedule& child);
  void count_knots(std::size_t knots);

 private:
  std::size_t depth_ = 0;
  std::size_t nodes_ = 1;
  std::size_t knots_ = 0;
  std::shared_ptr<const std::string> mistake_;
};

// Writes a schedule where a plain number may stand for a constant.
void write_argument(const Schedule& schedule, std::string& text);

template <class Kind, class... Arguments>
Schedule make_schedule(Arguments&&... arguments) {
  return Schedule(std::make_shared<const Kind>(std::forward<Arguments>(arguments)...));
}

}  // namespace paceline
