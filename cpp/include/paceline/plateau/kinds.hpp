// Every detector. The bindings, `scan`, the text form and the stored form follow from this list.
#pragma once

#include "paceline/plateau/divergence.hpp"
#include "paceline/plateau/last_k.hpp"
#include "paceline/plateau/non_finite.hpp"
#include "paceline/plateau/patience.hpp"
#include "paceline/plateau/plateau.hpp"
#include "paceline/plateau/spike.hpp"
#include "paceline/plateau/tiered.hpp"
#include "paceline/plateau/trend.hpp"

namespace paceline {

using Detectors = Kinds<Trend, Patience, LastK, Tiered, NonFinite, Plateau, Spike, Divergence>;

}  // namespace paceline
