// The whole C++ library.
#pragma once

#include "paceline/control/controller.hpp"
#include "paceline/plateau/counts.hpp"
#include "paceline/plateau/last_k.hpp"
#include "paceline/plateau/non_finite.hpp"
#include "paceline/plateau/patience.hpp"
#include "paceline/plateau/tiered.hpp"
#include "paceline/plateau/trend.hpp"
#include "paceline/schedule/schedule.hpp"
