// Every action, in the order in which their effects reach the rate. The bindings, the text form and
// the stored form follow from this list.
#pragma once

#include "paceline/control/actions/anneal.hpp"
#include "paceline/control/actions/cut.hpp"
#include "paceline/control/actions/rewarm.hpp"
#include "paceline/control/actions/rollback.hpp"
#include "paceline/control/actions/stop.hpp"

namespace paceline {

using Actions = Kinds<Cut, Rollback, Rewarm, Stop, Anneal>;

template <class... Each>
std::variant<Each...> one_of(Kinds<Each...>);
template <class... Each>
std::tuple<typename Each::Effect...> effects_of(Kinds<Each...>);

using Action = decltype(one_of(Actions{}));
using Effects = decltype(effects_of(Actions{}));

}  // namespace paceline
