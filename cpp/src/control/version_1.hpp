#pragma once

#include "paceline/state/archive.hpp"

namespace paceline {

// A controller's state in format version 1, as version 2 has it. The values are checked later.
Value upgraded_controller(const Value& state);

}  // namespace paceline
