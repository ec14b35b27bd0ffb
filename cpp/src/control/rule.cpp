#include "paceline/control/rule.hpp"

#include "arguments.hpp"

namespace paceline {

Rule::Rule(const Detector& detector, std::optional<Action> action, std::string metric,
           std::int64_t cooldown)
    : detector_(detector.clone()),
      action_(action),
      metric_(std::move(metric)),
      cooldown_(checked_count("Rule: cooldown", cooldown, 0)),
      watches_loss_(metric_ == kLoss) {
  if (metric_.empty() || metric_.size() > 1000) {
    refuse("Rule: metric", "be a name of 1 to 1000 bytes", quoted_text(metric_));
  }
}

std::string Rule::text() const {
  std::string text = "Rule(" + detector_->text();
  if (action_)
    text += ", " + std::visit([](const auto& action) { return action.text(); }, *action_);
  if (!watches_loss_) text += ", metric=" + quoted_text(metric_);
  return text + option_text("cooldown", static_cast<double>(cooldown_), 0) + ")";
}

}  // namespace paceline
