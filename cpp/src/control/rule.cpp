#include "paceline/control/rule.hpp"

#include "arguments.hpp"
#include "paceline/detectors/kinds.hpp"
#include "paceline/detectors/metric_names.hpp"

namespace paceline {
namespace {

template <class... Each>
bool is_one_of(const Detector& detector) {
  return (dynamic_cast<const Each*>(&detector) || ...);
}

}  // namespace

Rule::Rule(const Detector& detector, std::optional<Action> action, std::string metric,
           std::int64_t cooldown)
    : detector_(detector.clone()),
      action_(action),
      metric_(std::move(metric)),
      cooldown_(checked_count("Rule: cooldown", cooldown, 0)),
      watches_loss_(metric_ == kLoss),
      watches_for_trouble_(is_one_of<Divergence, NonFinite, Spike>(detector)),
      is_held_out_(paceline::is_held_out(metric_)),
      steers_(action && std::visit([](const auto& given) { return given.kSteers; }, *action)) {
  if (metric_.empty() || metric_.size() > 1000) {
    refuse("Rule: metric", "be a name of 1 to 1000 bytes", quoted_text(metric_));
  }
  if (higher_is_better(metric_)) assume_mode(Mode::max);
}

Rule::Rule(const Rule& other)
    : Rule(*other.detector_, other.action_, other.metric_, other.cooldown_) {
  if (detector_->direction() != other.detector_->direction()) detector_ = other.detector_->clone();
}

void Rule::assume_mode(Mode mode) {
  if (detector_->mode_was_assumed && detector_->direction().value_or(mode) != mode) {
    detector_ = detector_->with_mode(mode);
  }
}

std::string Rule::plain_text(std::string text) {
  for (const std::string_view given : {", mode='min')", "mode='min')"}) {
    const std::size_t at = text.find(given);
    if (at < text.find(", metric='")) text.erase(at, given.size() - 1);
  }
  return text;
}

std::string Rule::text() const {
  std::string text = "Rule(" + detector_->text();
  // Left out, it could be read back as the other mode.
  if (detector_->direction() == Mode::min && !watches_loss_ &&
      (!detector_->mode_was_assumed || higher_is_better(metric_))) {
    text.insert(text.size() - 1, text[text.size() - 2] == '(' ? "mode='min'" : ", mode='min'");
  }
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
