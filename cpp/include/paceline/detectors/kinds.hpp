// Every detector. The bindings, `scan`, the text form and the stored form follow from this list.
#pragma once

#include "paceline/detectors/divergence.hpp"
#include "paceline/detectors/last_k.hpp"
#include "paceline/detectors/non_finite.hpp"
#include "paceline/detectors/patience.hpp"
#include "paceline/detectors/plateau.hpp"
#include "paceline/detectors/spike.hpp"
#include "paceline/detectors/tiered.hpp"
#include "paceline/detectors/trend.hpp"
#include "paceline/detectors/trial.hpp"

namespace paceline {

using Detectors =
    Kinds<Trend, Patience, LastK, Tiered, NonFinite, Plateau, Spike, Divergence, Trial>;

}  // namespace paceline
