// Migrations from format version 2 to 3. The values are checked later, when they are loaded.
#pragma once

#include "paceline/state/archive.hpp"

namespace paceline::version_2 {

// A controller's whole state. `own_rules` are the texts of the rules that will load it.
Value upgraded_controller(const Value& state, const std::vector<std::string>& own_rules);

// The fields of the detector whose text starts `text`. `updates` counts those that its run had
// done, if it was in a rule.
Value upgraded_detector(std::string_view text, const Value& record,
                        std::optional<std::int64_t> updates);

}  // namespace paceline::version_2
