// The whole C++ library.
#pragma once

#include "paceline/control/controller.hpp"
#include "paceline/detectors/kinds.hpp"
#include "paceline/schedule/schedule.hpp"
#include "paceline/stats/counts.hpp"
