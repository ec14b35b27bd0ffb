#pragma once

#include <optional>

#include "paceline/control/actions/kinds.hpp"
#include "paceline/detectors/detector.hpp"

namespace paceline {

inline constexpr std::string_view kLoss = "loss";

// When `detector` fires on `metric`, do `action`, and then leave `cooldown` values uncounted.
// A rule owns a copy of its detector, and so does each copy of the rule.
class Rule {
 public:
  explicit Rule(const Detector& detector, std::optional<Action> action = std::nullopt,
                std::string metric = std::string(kLoss), std::int64_t cooldown = 0);
  Rule(const Rule& other) : Rule(*other.detector_, other.action_, other.metric_, other.cooldown_) {}
  Rule(Rule&&) = default;
  Rule& operator=(Rule&&) = default;

  Detector& detector() { return *detector_; }
  const Detector& detector() const { return *detector_; }
  const std::optional<Action>& action() const { return action_; }
  const std::string& metric() const { return metric_; }
  std::int64_t cooldown() const { return cooldown_; }

  bool watches_loss() const { return watches_loss_; }
  bool changes_rate() const { return steers_; }
  std::string text() const;

  // Whether the rule with this text has the same detector on the same metric.
  bool watches_as(std::string_view text) const;

 private:
  std::unique_ptr<Detector> detector_;
  std::optional<Action> action_;
  std::string metric_;
  std::int64_t cooldown_;
  bool watches_loss_, steers_;
};

}  // namespace paceline
