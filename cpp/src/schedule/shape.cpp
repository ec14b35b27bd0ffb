#include "paceline/schedule/shape.hpp"

#include <array>

#include "arguments.hpp"

namespace paceline {
namespace {

constexpr std::array<std::string_view, 5> kNames{"hold", "linear", "cosine", "geometric", "sqrt"};

}  // namespace

std::string_view name_of(Shape shape) { return kNames.at(static_cast<std::size_t>(shape)); }

std::string argument_text(Shape shape) { return quoted_text(name_of(shape)); }

Shape shape_named(std::string_view name, std::string_view what) {
  for (std::size_t i = 0; i < kNames.size(); ++i) {
    if (kNames[i] == name) return static_cast<Shape>(i);
  }
  refuse(what, "be one of hold, linear, cosine, geometric and sqrt", quoted_text(name));
}

}  // namespace paceline
