#include "paceline/state/parameters.hpp"

#include "arguments.hpp"

namespace paceline {

std::string argument_text(double value) { return number_text(value); }
std::string argument_text(std::int64_t value) { return std::to_string(value); }
std::string argument_text(std::size_t value) { return std::to_string(value); }
std::string argument_text(bool value) { return value ? "True" : "False"; }
std::string argument_text(const std::optional<double>& value) {
  return value ? number_text(*value) : "None";
}

}  // namespace paceline
