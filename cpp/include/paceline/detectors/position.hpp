#pragma once

#include <cstdint>

#include "paceline/state/archive.hpp"

namespace paceline::detail {

// Where a value stands: among those that a detector was given, and among the run's updates.
struct Position {
  std::int64_t index = 0, update = 0;

  void store(Archive& archive) {
    archive.count("index", index);
    archive.count("update", update);
  }
};

}  // namespace paceline::detail
