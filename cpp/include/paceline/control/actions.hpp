// What a rule can do to a run.
#pragma once

#include "paceline/control/actions/kinds.hpp"
