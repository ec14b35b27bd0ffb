#include "arguments.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <stdexcept>

namespace paceline {
namespace {

bool is_control(char c) { return static_cast<unsigned char>(c) < 0x20 || c == 0x7f; }

}  // namespace

std::string number_text(double value) {
  if (std::isnan(value)) return "nan";
  const double size = std::fabs(value);
  const bool plain = size == 0 || (size >= 1e-4 && size < 1e16);  // Python's choice of notation.
  char text[32];
  const auto format = plain ? std::chars_format::fixed : std::chars_format::scientific;
  return {text, std::to_chars(text, text + sizeof text, value, format).ptr};
}

std::string quoted_text(std::string_view text) {
  std::string out = "'";
  for (const char c : text) {
    if (is_control(c)) {
      constexpr char kHex[] = "0123456789abcdef";
      out += {'\\', 'x', kHex[c >> 4], kHex[c & 15]};
    } else {
      if (c == '\'' || c == '\\') out += '\\';
      out += c;
    }
  }
  return out + "'";
}

std::string excerpt(std::string_view text, std::size_t most) {
  std::size_t size = std::min(text.size(), most);
  while (size > 0 && size < text.size() && (text[size] & 0xc0) == 0x80) --size;  // Inside UTF-8.
  std::string out(text.substr(0, size));
  std::replace_if(out.begin(), out.end(), is_control, '?');
  return size < text.size() ? out + "..." : out;
}

std::string option_text(std::string_view name, double value, double fallback) {
  return value == fallback ? "" : ", " + std::string(name) + "=" + number_text(value);
}

void refuse(std::string_view what, std::string_view rule, std::string_view got) {
  throw std::invalid_argument(std::string(what) + " must " + std::string(rule) + ", got " +
                              excerpt(got, 120));
}

void refuse(std::string_view what, std::string_view rule, double got) {
  refuse(what, rule, number_text(got));
}

double checked_finite(std::string_view what, double value) {
  if (!std::isfinite(value)) refuse(what, "be finite", value);
  return value + 0.0;
}

double checked_positive(std::string_view what, double value) {
  if (checked_finite(what, value) <= 0) refuse(what, "be positive", value);
  return value;
}

double checked_share(std::string_view what, double value) {
  if (!(value > 0 && value < 1)) refuse(what, "be above 0 and below 1", value);
  return value;
}

double checked_at_least(std::string_view what, double value, double least) {
  if (checked_finite(what, value) < least) refuse(what, "be at least " + number_text(least), value);
  return value + 0.0;
}

double checked_within(std::string_view what, double value, double least, double most) {
  if (!(value >= least && value <= most)) {
    refuse(what, "be from " + number_text(least) + " to " + number_text(most), value);
  }
  return value + 0.0;
}

std::int64_t checked_count(std::string_view what, std::int64_t value, std::int64_t least,
                           std::int64_t most) {
  if (value < least) refuse(what, "be at least " + std::to_string(least), std::to_string(value));
  if (value > most) refuse(what, "be at most " + std::to_string(most), std::to_string(value));
  return value;
}

}  // namespace paceline
