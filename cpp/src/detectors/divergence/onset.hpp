// Where the trouble that Divergence has found began.
#pragma once

#include "paceline/detectors/divergence/history.hpp"

namespace paceline::divergence {

// Of a rise that reaches the latest value. It errs early, but never passes the last rollback.
// Requires history.has_block_since_resume().
Position onset_of_rise(const History& history, const Threshold& threshold);

}  // namespace paceline::divergence
