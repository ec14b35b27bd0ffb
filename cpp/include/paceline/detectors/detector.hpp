// What every detector can do. Bad arguments and bad state throw std::invalid_argument.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "paceline/detectors/metric_names.hpp"
#include "paceline/state/archive.hpp"
#include "paceline/state/parameters.hpp"

namespace paceline {

inline constexpr std::int64_t kMaxWindow = 10'000'000;

// Which way is progress. Detectors multiply values by sign_of(mode), and then want them to fall.
enum class Mode { min, max };

constexpr double sign_of(Mode mode) { return mode == Mode::min ? 1 : -1; }
std::string_view name_of(Mode mode);
Mode mode_named(std::string_view name, std::string_view what = "mode");
std::string argument_text(Mode mode);

// One value, as it reaches a rule: at once or late, but always in order.
struct Observation {
  std::int64_t update = 0;  // Which update gave it, from 0. For a metric, the updates done.
  std::int64_t step = 0;    // Where that update was on the schedule.
  double value = 0;
  double rate = 0;           // The rate that the update used.
  double rate_now = 0;       // The rate that a decision would change.
  std::int64_t spacing = 1;  // The updates since the rule's previous value.
  bool is_held_out = false;  // It is of a whole evaluation, and so cannot be one odd batch.

  // About which update gave the first of the latest `count` values.
  std::int64_t first_of(std::int64_t count) const {
    return spacing > 0 && count - 1 > update / spacing ? 0 : update - (count - 1) * spacing;
  }
};

struct Finding {
  bool fired = false;
  std::int64_t since = 0;  // The update at which what it found began.
};

using DetectorState = Value;

class Detector {
 public:
  virtual ~Detector() = default;

  // Takes the next value. Never throws.
  virtual Finding feed(const Observation& seen) = 0;

  // Takes a value that is not counted, during a rule's cooldown.
  virtual void overlook(double /*value*/) {}

  // Starts afresh after firing. Keeps skipped(), Patience's best and Tiered's previous value.
  virtual void restart() = 0;

  // Forgets everything.
  virtual void reset();

  // The rate in use has risen since the last value, as on each step of a warm-up.
  virtual void rate_rose() {}

  // The run went back to weights from before the update `since`. The update numbers go on.
  virtual void forget(std::int64_t /*since*/) { restart(); }

  // The values that have just been non-finite did no harm, and the run goes on as it is.
  virtual void forget_non_finite() {}

  // The values have got worse with no harm done, and are sound at about this level. It is
  // multiplied by the sign of the mode, and is 0 if unknown.
  virtual void accept_level(double /*level*/) {}

  // The update at which trouble began that it has fired on and not seen end, or that it suspects
  // and has yet to confirm. Weights from that update on may be harmed.
  virtual std::optional<std::int64_t> trouble_since() const { return std::nullopt; }

  // How many values it needs with no rise between them, or 0 if rises do not hold it back.
  virtual std::int64_t values_needed() const { return 0; }

  // Whether it also takes the losses of updates that a gradient scaler skipped.
  virtual bool sees_skipped_updates() const { return false; }

  // Whether a run that gives it no losses has made a mistake.
  virtual bool requires_losses() const { return true; }

  // The most values that it remembers.
  virtual std::size_t capacity() const { return 0; }

  // How many non-finite values were left out of the history.
  std::int64_t skipped() const { return skipped_; }

  // Whether its maker gave no `mode`. A rule then takes one from its host or its metric's name.
  bool mode_was_assumed = false;

  // Its mode, if it has one; and a detector like it with this mode, which has seen nothing.
  virtual std::optional<Mode> direction() const = 0;
  virtual std::unique_ptr<Detector> with_mode(Mode mode) const = 0;

  DetectorState state() const;
  void load(const DetectorState& state);  // All or nothing.

  // Saves or loads its fields, always the same ones. A failed load may leave them half-changed.
  virtual void store(Archive& archive) = 0;

  virtual std::string text() const = 0;  // The call that builds it.
  virtual std::unique_ptr<Detector> clone() const = 0;

 protected:
  // Counts a non-finite value, and says whether this was one.
  bool skips(double value) {
    if (value - value == 0) return false;
    ++skipped_;
    return true;
  }

  void store_skipped(Archive& archive) { archive.count("skipped", skipped_); }

 private:
  virtual void move_from(Detector& other) = 0;  // Requires one of the same class.

  std::int64_t skipped_ = 0;
};

// The base of a detector D that describes itself (parameters.hpp), and has `bool update(value)`
// for use outside a rule.
template <class D>
class DetectorOf : public Detector {
 public:
  static auto readings() { return std::tuple(); }

  std::string text() const final { return text_of(static_cast<const D&>(*this)); }
  std::unique_ptr<Detector> clone() const final {
    return std::make_unique<D>(static_cast<const D&>(*this));
  }

  std::optional<Mode> direction() const final {
    std::optional<Mode> found;
    const auto look = [&](const auto& value) {
      if constexpr (std::is_same_v<decltype(value), const Mode&>) found = value;
    };
    std::apply([&](const auto&... parameters) { (look(std::invoke(parameters.get, self())), ...); },
               D::parameters());
    return found;
  }

  std::unique_ptr<Detector> with_mode(Mode mode) const final {
    const auto argument = [&](const auto& value) {
      using Type = std::decay_t<decltype(value)>;
      if constexpr (std::is_same_v<Type, Mode>) {
        return mode;
      } else if constexpr (std::is_same_v<Type, std::size_t>) {
        return static_cast<std::int64_t>(value);
      } else {
        return value;
      }
    };
    const auto make = [&](const auto&... parameters) {
      return std::make_unique<D>(argument(std::invoke(parameters.get, self()))...);
    };
    std::unique_ptr<Detector> made = std::apply(make, D::parameters());
    made->mode_was_assumed = mode_was_assumed;
    return made;
  }

 protected:
  static auto mode_parameter() { return defaulted("mode", &D::mode, Mode::min); }
  static auto skipped_reading() {
    return reading("skipped", &Detector::skipped, "How many non-finite values were left out.");
  }
  static auto trouble_reading() {
    return reading("trouble_since", &Detector::trouble_since,
                   "In a rule, the update at which the current trouble began, or None if there is "
                   "none. Trouble is current if it has fired the detector and not ended, or if it "
                   "is suspected and has not yet lasted long enough to fire it.");
  }

 private:
  const D& self() const { return static_cast<const D&>(*this); }
  void move_from(Detector& other) final { static_cast<D&>(*this) = static_cast<D&&>(other); }
};

}  // namespace paceline
