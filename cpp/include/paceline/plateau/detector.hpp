// What every detector can do. Bad arguments and bad state throw std::invalid_argument.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace paceline {

inline constexpr std::int64_t kMaxWindow = 10'000'000;

// Which way is progress. Detectors multiply values by sign_of(mode), and then want them to fall.
enum class Mode { min, max };

constexpr double sign_of(Mode mode) { return mode == Mode::min ? 1 : -1; }
std::string_view name_of(Mode mode);
Mode mode_named(std::string_view name, std::string_view what = "mode");

struct DetectorState {
  std::vector<double> values;  // What it remembers, oldest first, as they were given.
  std::int64_t count = 0;      // The detector's one counter, if it has one.
  std::int64_t skipped = 0;
};

class Detector {
 public:
  virtual ~Detector() = default;

  // Takes the next value, and says whether the detector's condition holds. Only Tiered reads
  // `rate`. Never throws.
  virtual bool feed(double value, double rate) = 0;

  // Takes a value that is not counted, during a rule's cooldown.
  virtual void overlook(double /*value*/) {}

  // Starts afresh after firing. Keeps skipped(), Patience's best and Tiered's previous value.
  virtual void restart() = 0;

  // Forgets everything.
  virtual void reset();

  // Whether a rise of the schedule makes the history misleading.
  virtual bool restarts_on_rise() const { return false; }

  // How many non-finite values were left out of the history.
  std::int64_t skipped() const { return skipped_; }

  virtual std::size_t capacity() const = 0;  // The most values that it remembers.

  DetectorState state() const;
  void load(const DetectorState& state);  // All or nothing.

  virtual std::string text() const = 0;  // The call that builds it.
  virtual std::unique_ptr<Detector> clone() const = 0;

 protected:
  // Counts a non-finite value, and says whether this was one.
  bool skips(double value) {
    if (value - value == 0) return false;
    ++skipped_;
    return true;
  }

  virtual void save_to(DetectorState& state) const = 0;
  // Is given finite values, at most capacity(). Throws, if at all, before it changes anything.
  virtual void load_from(const DetectorState& state) = 0;

  static std::string mode_text(Mode mode) { return mode == Mode::min ? "" : ", mode='max'"; }

 private:
  std::int64_t skipped_ = 0;
};

}  // namespace paceline
