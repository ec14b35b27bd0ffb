// Migrations from format version 1.
#pragma once

#include "paceline/state/archive.hpp"

namespace paceline {

// A controller's state in format version 1, as version 2 has it. The values are checked later.
Value upgraded_controller(const Value& state);

// The named fields of the detector whose text starts `text`. Version 1 gave every detector the same
// three: values, count and skipped.
Value upgraded_detector(std::string_view text, const Value& record);

}  // namespace paceline
