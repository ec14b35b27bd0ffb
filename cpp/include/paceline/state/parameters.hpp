// How a detector or an action describes itself. Its text, and its Python constructor, attributes
// and pickle, all follow from these static members:
//
//   kName, kDoc     its name, and its docstring without the signature, with "Args:" and "Example:"
//   parameters()    a tuple of Parameter, in the order of its constructor's arguments
//   readings()      a tuple of Reading: what else Python may ask of it
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>

namespace paceline {

template <class... Each>
struct Kinds {};

enum class Passing {
  always_written,  // By position or by name. The text gives it by position.
  unless_default,  // By position or by name. The text gives it by position, or leaves it out.
  optional,        // By position or by name. The text names it, unless it has its default.
  by_name,         // As `optional`, but Python takes it by name only.
};

template <class Owner, class Result>
struct Parameter {
  using Type = std::decay_t<Result>;

  const char* name;
  Result (Owner::*get)() const;
  Passing passing = Passing::always_written;
  std::optional<Type> fallback;
};

template <class Owner, class Result>
Parameter<Owner, Result> required(const char* name, Result (Owner::*get)() const) {
  return {name, get, Passing::always_written, std::nullopt};
}

template <class Owner, class Result>
Parameter<Owner, Result> defaulted(const char* name, Result (Owner::*get)() const,
                                   std::decay_t<Result> fallback,
                                   Passing passing = Passing::by_name) {
  return {name, get, passing, std::move(fallback)};
}

template <class Getter>
struct Reading {
  const char* name;
  Getter get;
  const char* doc;
};

template <class Getter>
Reading<Getter> reading(const char* name, Getter get, const char* doc) {
  return {name, get, doc};
}

// A value as Python reads it. Other types add their overload beside themselves.
std::string argument_text(double value);
std::string argument_text(std::int64_t value);
std::string argument_text(std::size_t value);
std::string argument_text(bool value);
std::string argument_text(const std::optional<double>& value);

// The call that builds `self`. Plans are recognised by it, so it is a stored format.
template <class T>
std::string text_of(const T& self) {
  std::string text;
  [[maybe_unused]] const auto write = [&](const auto& parameter) {
    const auto& value = std::invoke(parameter.get, self);
    if (parameter.passing != Passing::always_written && value == *parameter.fallback) return;
    const bool named =
        parameter.passing == Passing::optional || parameter.passing == Passing::by_name;
    if (!text.empty()) text += ", ";
    if (named) text.append(parameter.name).append("=");
    text += argument_text(value);
  };
  std::apply([&](const auto&... parameters) { (write(parameters), ...); }, T::parameters());
  return std::string(T::kName) + "(" + text + ")";
}

}  // namespace paceline
