#include "paceline/state/archive.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "arguments.hpp"

namespace paceline {
namespace {

std::string_view kind_of(const Value& value) {
  constexpr std::string_view kNames[] = {"None",     "a bool", "an int", "a float",
                                         "a string", "a list", "a list"};
  return kNames[value.data.index()];
}

template <class T>
const T& expect(const Value& value, const std::string& place, const char* rule) {
  const T* found = std::get_if<T>(&value.data);
  if (!found) refuse(place, rule, kind_of(value));
  return *found;
}

}  // namespace

Archive::Archive(const Value& record, std::string place)
    : source_(&list_in(record, place)), place_(std::move(place)) {
  for (const Value& item : *source_) {
    const auto* pair = std::get_if<Value::List>(&item.data);
    if (!pair || pair->size() != 2 || !std::holds_alternative<std::string>(pair->front().data)) {
      refuse(place_, "hold named fields", kind_of(item));
    }
  }
}

const Value* Archive::find(std::string_view name) const {
  if (!loading()) return nullptr;
  for (const Value& item : *source_) {
    const auto& pair = std::get<Value::List>(item.data);
    if (std::get<std::string>(pair[0].data) == name) return &pair[1];
  }
  return nullptr;
}

const Value& Archive::at(std::string_view name) const {
  if (const Value* found = find(name)) return *found;
  throw std::invalid_argument(place_ + " is damaged: it has no " + quoted_text(name));
}

std::string Archive::place_of(std::string_view name) const {
  return place_ + "[" + quoted_text(name) + "]";
}

void Archive::count(std::string_view name, std::int64_t& value, std::int64_t most) {
  field(name, value);
  if (loading()) checked_count(place_of(name), value, 0, most);
}

void Archive::count(std::string_view name, std::optional<std::int64_t>& value) {
  field(name, value);
  if (loading() && value) checked_count(place_of(name), *value, 0);
}

void Archive::finite(std::string_view name, double& value) {
  field(name, value);
  if (loading()) checked_finite(place_of(name), value);
}

void Archive::finite(std::string_view name, std::optional<double>& value) {
  field(name, value);
  if (loading() && value) checked_finite(place_of(name), *value);
}

void Archive::finite(std::string_view name, std::vector<double>& values, std::size_t most) {
  field(name, values);
  if (!loading()) return;
  const std::string place = place_of(name);
  checked_count("the length of " + place, static_cast<std::int64_t>(values.size()), 0,
                static_cast<std::int64_t>(most));
  for (const double value : values) checked_finite(place, value);
}

void Archive::within(std::string_view name, double& value, double least, double most) {
  finite(name, value);
  if (loading()) checked_within(place_of(name), value, least, most);
}

void Archive::require(bool holds, std::string_view name, std::string_view rule) const {
  if (loading() && !holds) {
    throw std::invalid_argument(place_of(name) + " must " + std::string(rule));
  }
}

// JSON has no NaN or infinity, and NaN would make equal states unequal, so those go as text.
Value Archive::pack(double value) {
  return std::isfinite(value) ? Value{value} : Value{number_text(value)};
}

Value Archive::pack(const std::vector<double>& values) {
  const auto is_finite = [](double value) { return std::isfinite(value); };
  return std::all_of(values.begin(), values.end(), is_finite) ? Value{values}
                                                              : pack<double>(values);
}

void Archive::unpack(const Value& saved, const std::string& place, bool& value) {
  value = expect<bool>(saved, place, "be a bool");
}

void Archive::unpack(const Value& saved, const std::string& place, std::int64_t& value) {
  value = checked_count(place, expect<std::int64_t>(saved, place, "be an int"), -kMaxCount);
}

void Archive::unpack(const Value& saved, const std::string& place, double& value) {
  if (const auto* whole = std::get_if<std::int64_t>(&saved.data)) {
    value = static_cast<double>(*whole);
    return;
  }
  if (const auto* text = std::get_if<std::string>(&saved.data)) {
    for (const double special : {HUGE_VAL, -HUGE_VAL, std::nan("")}) {
      value = special;
      if (*text == number_text(special)) return;
    }
  }
  value = expect<double>(saved, place, "be a number");
}

void Archive::unpack(const Value& saved, const std::string& place, std::string& value) {
  value = expect<std::string>(saved, place, "be a string");
}

void Archive::unpack(const Value& saved, const std::string& place, std::vector<double>& values) {
  if (const auto* numbers = std::get_if<std::vector<double>>(&saved.data)) {
    values = *numbers;
    return;
  }
  values.clear();
  for (const Value& item : list_in(saved, place)) unpack(item, place, values.emplace_back());
}

const Value::List& Archive::list_in(const Value& saved, const std::string& place) {
  return expect<Value::List>(saved, place, "be a list of items");
}

void Archive::check_size(const std::string& place, std::size_t size, std::size_t expected) {
  if (size != expected) {
    refuse(place, "have " + std::to_string(expected) + " items", std::to_string(size));
  }
}

std::int64_t version_of(const Value& state) {
  std::int64_t version = 0;
  Archive(state, "state").field("version", version);
  if (version > kFormatVersion) {
    throw std::invalid_argument("state has format version " + std::to_string(version) +
                                ", from a newer paceline: this one reads up to version " +
                                std::to_string(kFormatVersion));
  }
  return checked_count("state['version']", version, 1);
}

}  // namespace paceline
