// Checking arguments, and writing them as the text that Python reads back.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace paceline {

// Leaves room for sums and differences of such values.
inline constexpr double kLargest = 8e307;

// The shortest text that reads back as `value`. Whole numbers have no decimal point.
std::string number_text(double value);

// `text` in single quotes, with quotes, backslashes and control characters escaped.
std::string quoted_text(std::string_view text);

// The start of `text`, safe to print in a message.
std::string excerpt(std::string_view text, std::size_t most);

// ", name=value", or nothing when `value` is the default.
std::string option_text(std::string_view name, double value, double fallback);

// Throws std::invalid_argument("<what> must <rule>, got <got>"). `what` reads "sgdr: period".
[[noreturn]] void refuse(std::string_view what, std::string_view rule, std::string_view got);
[[noreturn]] void refuse(std::string_view what, std::string_view rule, double got);

// Each returns its value, with -0 made 0, or refuses it. All refuse NaN and the infinities.
double checked_finite(std::string_view what, double value);
double checked_positive(std::string_view what, double value);
double checked_share(std::string_view what, double value);  // Above 0 and below 1.
double checked_at_least(std::string_view what, double value, double least);
double checked_within(std::string_view what, double value, double least, double most);
std::int64_t checked_count(std::string_view what, std::int64_t value, std::int64_t least,
                           std::int64_t most = std::int64_t{1} << 53);

}  // namespace paceline
