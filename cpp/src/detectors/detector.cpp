#include "paceline/detectors/detector.hpp"

#include "arguments.hpp"
#include "state/version_1.hpp"
#include "state/version_2.hpp"

namespace paceline {

std::string_view name_of(Mode mode) { return mode == Mode::min ? "min" : "max"; }

Mode mode_named(std::string_view name, std::string_view what) {
  if (name == "min") return Mode::min;
  if (name == "max") return Mode::max;
  refuse(what, "be 'min' or 'max'", quoted_text(name));
}

std::string argument_text(Mode mode) { return quoted_text(name_of(mode)); }

void Detector::reset() {
  restart();
  skipped_ = 0;
}

DetectorState Detector::state() const {
  Archive archive;
  std::int64_t version = kFormatVersion;
  std::string own = text();
  archive.field("version", version);
  archive.field("detector", own);
  const_cast<Detector&>(*this).store(archive);
  return archive.take();
}

void Detector::load(const DetectorState& state) {
  const std::int64_t version = version_of(state);
  std::string saved;
  Archive(state, "state").field("detector", saved);
  if (saved != text()) refuse("state", "be that of " + excerpt(text(), 120), saved);
  Value older;
  if (version == 1) older = upgraded_detector(saved, state);
  if (version <= 2) older = version_2::upgraded_detector(saved, version == 1 ? older : state, {});
  const std::unique_ptr<Detector> loaded = clone();
  Archive::unpack(version > 2 ? state : older, "state", *loaded);
  move_from(*loaded);
}

}  // namespace paceline
