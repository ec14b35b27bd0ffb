// The step, constants, pointwise operations and composition.
#include <algorithm>
#include <cmath>

#include "arguments.hpp"
#include "schedule/node.hpp"

namespace paceline {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

class Step final : public Node {
 public:
  double at(double step) const override { return step; }
  void fill(const double* steps, double* out, std::size_t count, double*) const override {
    std::copy_n(steps, count, out);
  }
  void write(std::string& text) const override { text += "step"; }
};

class Constant final : public Node {
 public:
  explicit Constant(double value) : value_(checked_finite("constant: value", value)) {}
  double at(double) const override { return value_; }
  void fill(const double*, double* out, std::size_t count, double*) const override {
    std::fill_n(out, count, value_);
  }
  void write(std::string& text) const override { text += "constant(" + number_text(value_) + ")"; }
  const double* number() const override { return &value_; }

 private:
  double value_;
};

// Writes `operand`, in brackets if it binds less tightly than `least`.
void write_operand(const Schedule& operand, Binding least, bool as_number, std::string& text) {
  const double* number = as_number ? operand.node().number() : nullptr;
  const bool brackets = (number && *number < 0 ? Binding::sign : operand.node().binding()) < least;
  if (brackets) text += '(';
  if (number) {
    text += number_text(*number);
  } else {
    operand.node().write(text);
  }
  if (brackets) text += ')';
}

template <class Operation>
class Pointwise final : public Node {
 public:
  // With Binding::atom, `symbol` is the name of a function.
  Pointwise(const Schedule& a, const Schedule& b, const char* symbol, Binding binding, Operation op)
      : a_(a), b_(b), symbol_(symbol), binding_(binding), operation_(op) {
    count_child(a);
    count_child(b);
  }

  double at(double step) const override {
    return operation_(a_.node().at(step), b_.node().at(step));
  }

  void fill(const double* steps, double* out, std::size_t count, double* scratch) const override {
    a_.node().fill(steps, out, count, scratch + kBlock);
    b_.node().fill(steps, scratch, count, scratch + kBlock);
    for (std::size_t i = 0; i < count; ++i) out[i] = operation_(out[i], scratch[i]);
  }

  void write(std::string& text) const override {
    if (binding_ == Binding::atom) {
      text.append(symbol_).append("(");
      write_argument(a_, text);
      text += ", ";
      write_argument(b_, text);
      text += ')';
      return;
    }
    const auto tighter = static_cast<Binding>(static_cast<int>(binding_) + 1);
    const bool from_right = binding_ == Binding::power;
    // Two plain numbers would read back as one constant, so one of them stays spelled out.
    write_operand(a_, from_right ? tighter : binding_, !b_.node().number(), text);
    text.append(" ").append(symbol_).append(" ");
    write_operand(b_, from_right ? Binding::sign : tighter, true, text);
  }

  Binding binding() const override { return binding_; }

 private:
  Schedule a_, b_;
  const char* symbol_;
  Binding binding_;
  Operation operation_;
};

template <class Operation>
Schedule pointwise(const Schedule& a, const Schedule& b, const char* symbol, Binding binding,
                   Operation operation) {
  return make_schedule<Pointwise<Operation>>(a, b, symbol, binding, operation);
}

class Logarithm final : public Node {
 public:
  explicit Logarithm(const Schedule& a) : a_(a) { count_child(a); }

  double at(double step) const override { return std::log(a_.node().at(step)); }

  void fill(const double* steps, double* out, std::size_t count, double* scratch) const override {
    a_.node().fill(steps, out, count, scratch + kBlock);
    for (std::size_t i = 0; i < count; ++i) out[i] = std::log(out[i]);
  }

  void write(std::string& text) const override {
    text += "log(";
    write_argument(a_, text);
    text += ')';
  }

 private:
  Schedule a_;
};

class Composition final : public Node {
 public:
  Composition(const Schedule& outer, const Schedule& inner) : outer_(outer), inner_(inner) {
    count_child(outer);
    count_child(inner);
  }

  double at(double step) const override {
    const double inner = inner_.node().at(step);
    return inner < kInfinity ? outer_.node().at(inner > 0 ? inner : 0) : kNan;
  }

  void fill(const double* steps, double* out, std::size_t count, double* scratch) const override {
    inner_.node().fill(steps, scratch, count, scratch + kBlock);
    if (std::all_of(scratch, scratch + count, [](double inner) { return inner < kInfinity; })) {
      for (std::size_t i = 0; i < count; ++i) scratch[i] = scratch[i] > 0 ? scratch[i] : 0;
      outer_.node().fill(scratch, out, count, scratch + kBlock);
    } else {
      for (std::size_t i = 0; i < count; ++i) out[i] = at(steps[i]);
    }
  }

  void write(std::string& text) const override {
    write_operand(outer_, Binding::atom, false, text);
    text += '(';
    inner_.node().write(text);
    text += ')';
  }

 private:
  Schedule outer_, inner_;
};

// The floor of the exact quotient, as in Python: 1 // 0.1 is 9, although 1 / 0.1 rounds to 10.
double exact_floor_quotient(double a, double b) {
  const double quotient = a / b, whole = std::floor(quotient);
  if (whole != quotient) return whole;
  const double remainder = std::fma(-whole, b, a);
  return (b > 0 ? remainder < 0 : remainder > 0) ? whole - 1 : whole;
}

}  // namespace

Schedule step() { return make_schedule<Step>(); }

Schedule constant(double value) { return make_schedule<Constant>(value); }

Schedule Schedule::operator()(const Schedule& inner) const {
  return make_schedule<Composition>(*this, inner);
}

Schedule operator+(const Schedule& a, const Schedule& b) {
  return pointwise(a, b, "+", Binding::sum, [](double x, double y) { return x + y; });
}

Schedule operator-(const Schedule& a, const Schedule& b) {
  return pointwise(a, b, "-", Binding::sum, [](double x, double y) { return x - y; });
}

Schedule operator*(const Schedule& a, const Schedule& b) {
  return pointwise(a, b, "*", Binding::product, [](double x, double y) { return x * y; });
}

Schedule operator/(const Schedule& a, const Schedule& b) {
  return pointwise(a, b, "/", Binding::product, [](double x, double y) { return x / y; });
}

Schedule floor_divide(const Schedule& a, const Schedule& b) {
  return pointwise(a, b, "//", Binding::product,
                   [](double x, double y) { return exact_floor_quotient(x, y); });
}

Schedule power(const Schedule& a, const Schedule& b) {
  return pointwise(a, b, "**", Binding::power, [](double x, double y) { return std::pow(x, y); });
}

Schedule logarithm(const Schedule& a) { return make_schedule<Logarithm>(a); }

// These two pass a NaN on from either side, so that it is reported and not hidden.
Schedule minimum(const Schedule& a, const Schedule& b) {
  return pointwise(a, b, "minimum", Binding::atom,
                   [](double x, double y) { return x < y || x != x ? x : y; });
}

Schedule maximum(const Schedule& a, const Schedule& b) {
  return pointwise(a, b, "maximum", Binding::atom,
                   [](double x, double y) { return x > y || x != x ? x : y; });
}

}  // namespace paceline
