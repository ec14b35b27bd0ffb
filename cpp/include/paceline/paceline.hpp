// The whole C++ library.
#pragma once

#include "paceline/control/controller.hpp"
#include "paceline/plateau/counts.hpp"
#include "paceline/plateau/kinds.hpp"
#include "paceline/schedule/schedule.hpp"
