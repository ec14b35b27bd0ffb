#include "paceline/control/rule.hpp"

#include "arguments.hpp"

namespace paceline {

Rule::Rule(const Detector& detector, std::optional<Action> action, std::string metric,
           std::int64_t cooldown)
    : detector_(detector.clone()),
      action_(action),
      metric_(std::move(metric)),
      cooldown_(checked_count("Rule: cooldown", cooldown, 0)),
      watches_loss_(metric_ == kLoss),
      steers_(action && std::visit([](const auto& each) { return each.kSteers; }, *action)) {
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

bool Rule::watches_as(std::string_view text) const {
  const std::string start = "Rule(" + detector_->text();
  if (text.substr(0, start.size()) != start) return false;
  const std::size_t named = text.find(", metric='");
  if (named == text.npos) return watches_loss_;
  const std::string own = ", metric=" + quoted_text(metric_);
  return text.substr(named, own.size()) == own;
}

}  // namespace paceline
