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
  Rule(const Rule& other);
  Rule(Rule&&) = default;
  Rule& operator=(Rule&&) = default;

  Detector& detector() { return *detector_; }
  const Detector& detector() const { return *detector_; }
  const std::optional<Action>& action() const { return action_; }
  const std::string& metric() const { return metric_; }
  std::int64_t cooldown() const { return cooldown_; }

  bool watches_loss() const { return watches_loss_; }
  bool watches_for_trouble() const { return watches_for_trouble_; }  // Such as a blow-up.
  bool is_held_out() const { return is_held_out_; }  // Its metric is, as "val_loss".
  bool changes_rate() const { return steers_; }
  template <class A>
  bool acts_by() const {
    return action_ && std::holds_alternative<A>(*action_);
  }
  std::string text() const;

  // Gives a mode to a detector whose maker gave none. If that changes it, it starts afresh.
  void assume_mode(Mode mode);

  // Whether the rule with this plain text has the same detector on the same metric.
  bool watches_as(std::string_view text) const;

  // A rule's text without "mode='min'", so that two which mean the same are equal.
  static std::string plain_text(std::string text);

 private:
  std::unique_ptr<Detector> detector_;
  std::optional<Action> action_;
  std::string metric_;
  std::int64_t cooldown_;
  bool watches_loss_, watches_for_trouble_, is_held_out_, steers_;
};

}  // namespace paceline
