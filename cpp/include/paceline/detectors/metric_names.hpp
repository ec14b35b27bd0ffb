// What a metric's name says about it. The rules and the log reports both ask here.
#pragma once

#include <string_view>

namespace paceline {

// Whether a name, such as "val_accuracy", "metrics/mAP50(B)" or "reward", says that higher is
// better. False for a name that also speaks of a loss, an error or a spread, such as "reward_std",
// and for a name that says nothing.
bool higher_is_better(std::string_view metric);

// Whether a name, such as "val_loss" or "eval/loss", says that it is measured on held-out data.
bool is_held_out(std::string_view metric);

}  // namespace paceline
