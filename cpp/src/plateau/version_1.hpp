// Format version 1 gave every detector the same three fields: values, count and skipped.
#pragma once

#include "paceline/state/archive.hpp"

namespace paceline {

// The named fields of the detector whose text starts `text`, from its record in version 1.
inline Value upgraded_detector(std::string_view text, const Value& record) {
  Archive old(record, "state"), upgraded;
  const std::string_view name = text.substr(0, text.find('('));
  const bool has_ring = name == "Trend" || name == "LastK";
  std::vector<double> values;
  std::int64_t count = 0, skipped = 0;
  old.finite("values", values, has_ring ? kMaxCount : 1);
  old.count("count", count);
  old.count("skipped", skipped);
  std::optional<double> only = values.empty() ? std::nullopt : std::optional(values[0]);
  if (has_ring) {
    upgraded.field("values", values);
  } else {
    upgraded.field(name == "Patience" ? "best" : "previous", only);
  }
  upgraded.field(name == "Trend" ? "head" : "in_a_row", count);
  upgraded.field("skipped", skipped);
  return upgraded.take();
}

}  // namespace paceline
