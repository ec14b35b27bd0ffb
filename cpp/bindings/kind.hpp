// The Python type of a detector or an action, made from its own description (parameters.hpp).
#pragma once

#include "convert.hpp"

namespace paceline::bindings {

template <class T>
T to_argument(py::handle given, const std::string& what) {
  if constexpr (std::is_same_v<T, double>) {
    return to_number(given, what);
  } else if constexpr (std::is_same_v<T, std::optional<double>>) {
    return to_optional_number(given, what);
  } else if constexpr (std::is_same_v<T, bool>) {
    return to_flag(given, what);
  } else if constexpr (std::is_same_v<T, std::int64_t>) {
    return to_whole(given, what);
  } else if constexpr (std::is_same_v<T, Mode>) {
    return mode_named(to_text(given, what), what);
  } else if constexpr (std::is_same_v<T, Shape>) {
    return shape_named(to_text(given, what), what);
  } else {
    T tiers;
    for (const py::object& item : to_items(given, what, Tiered::kMaxTiers)) {
      const auto fields = to_fields(item, "Tiered: each tier", "(drop, loss, rate)", 3);
      tiers.push_back({to_number(fields[0], "Tiered: each drop"),
                       to_number(fields[1], "Tiered: each loss"),
                       to_number(fields[2], "Tiered: each rate")});
    }
    return tiers;
  }
}

template <class T>
py::object to_attribute(const T& value) {
  if constexpr (std::is_arithmetic_v<T>) {
    return py::cast(value);
  } else if constexpr (std::is_enum_v<T>) {
    return py::cast(name_of(value));
  } else if constexpr (std::is_same_v<T, std::vector<Tier>>) {
    py::list list;
    for (const Tier& tier : T(value)) list.append(py::make_tuple(tier.drop, tier.loss, tier.rate));
    return py::tuple(list);
  } else {
    return or_none(value);
  }
}

template <class T, class Visit>
void for_each_parameter([[maybe_unused]] Visit visit) {
  std::apply([&](const auto&... parameters) { (visit(parameters), ...); }, T::parameters());
}

template <class T>
std::string signature_of() {
  std::string text;
  bool has_star = false;
  for_each_parameter<T>([&](const auto& parameter) {
    if (!text.empty()) text += ", ";
    if (parameter.passing == Passing::by_name && !std::exchange(has_star, true)) text += "*, ";
    text += parameter.name;
    if (parameter.fallback) text += "=" + std::string(py::repr(to_attribute(*parameter.fallback)));
  });
  return std::string(T::kName) + "(" + text + ")";
}

template <class T>
T construct(const py::args& args, const py::kwargs& kwargs) {
  const auto mismatch = [] { return py::type_error("expected " + signature_of<T>()); };
  std::size_t by_position = 0, by_name = 0;
  [[maybe_unused]] const auto take = [&](const auto& parameter) {
    using Own = typename std::decay_t<decltype(parameter)>::Type;
    using Type = std::conditional_t<std::is_same_v<Own, std::size_t>, std::int64_t, Own>;
    const std::string what = std::string(T::kName) + ": " + parameter.name;
    if (by_position < args.size() && parameter.passing != Passing::by_name) {
      return to_argument<Type>(py::object(args[by_position++]), what);
    }
    if (kwargs.contains(parameter.name)) {
      ++by_name;
      return to_argument<Type>(py::object(kwargs[parameter.name]), what);
    }
    if (!parameter.fallback) throw mismatch();
    return static_cast<Type>(*parameter.fallback);
  };
  // In braces, so that they are taken in order.
  auto values = std::apply(
      [&](const auto&... parameters) { return std::tuple{take(parameters)...}; }, T::parameters());
  if (by_position < args.size() || by_name < kwargs.size()) throw mismatch();
  T made = std::make_from_tuple<T>(std::move(values));
  if constexpr (std::is_base_of_v<Detector, T>) {
    for_each_parameter<T>([&](const auto& parameter) {
      made.mode_was_assumed |=
          std::string_view(parameter.name) == "mode" && !kwargs.contains("mode");
    });
  }
  return made;
}

// paceline exports every name in the module's __all__.
template <class T>
class KindType : public BoxType<T> {
 public:
  explicit KindType(py::module_& module, std::vector<PyType_Slot> slots = {})
      : BoxType<T>(module, T::kName, (signature_of<T>() + "\n--\n\n" + T::kDoc).c_str(),
                   std::move(slots)) {
    std::vector<const char*> names;
    for_each_parameter<T>([&](const auto& parameter) {
      names.push_back(parameter.name);
      const std::string doc = std::string("The value of the argument `") + parameter.name + "`.";
      add_attribute(parameter.name, parameter.get, doc.c_str());
    });
    std::apply(
        [&](const auto&... readings) {
          (add_attribute(readings.name, readings.get, readings.doc), ...);
        },
        T::readings());
    this->constructor(&construct<T>).pickled_by(names);
    module.attr("__all__").attr("append")(T::kName);
  }

 private:
  template <class Getter>
  void add_attribute(const char* name, Getter get, const char* doc) {
    this->property(
        name, [get](const T& self) { return to_attribute(std::invoke(get, self)); }, doc);
  }
};

// "a Trend, Patience or LastK", for messages.
template <class... Each>
std::string any_of(Kinds<Each...>, const std::string& suffix = "") {
  std::string text;
  std::size_t left = sizeof...(Each);
  ((text += Each::kName + suffix + (--left > 1 ? ", " : left == 1 ? " or " : "")), ...);
  return "a " + text;
}

}  // namespace paceline::bindings
