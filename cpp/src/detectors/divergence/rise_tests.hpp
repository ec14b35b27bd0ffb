// Divergence's tests of whether the values have left their best level.
#pragma once

#include "paceline/detectors/divergence/history.hpp"

namespace paceline::divergence {

// How many of the latest blocks a rise, or a recovery, must last for.
std::size_t lasting_width(const History& history);

// Whether the closed blocks show a rise that has lasted. Requires kLeastBlocks of them.
bool has_risen(const History& history, double best);

// Whether the latest values are high enough for such a rise, however briefly. Requires a block.
bool is_rising(const History& history, const Threshold& threshold);

}  // namespace paceline::divergence
