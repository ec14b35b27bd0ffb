#pragma once

#include <string>
#include <string_view>

namespace paceline {

// How a value travels from one knot to the next. `sqrt` is the "1-sqrt" cooldown.
enum class Shape { hold, linear, cosine, geometric, sqrt };

std::string_view name_of(Shape shape);
std::string argument_text(Shape shape);  // The name, in quotes.

// Throws std::invalid_argument, starting with `what`, unless `name` names a shape.
Shape shape_named(std::string_view name, std::string_view what = "shape");

}  // namespace paceline
