#include "paceline/control/actions.hpp"

#include "arguments.hpp"

namespace paceline {

Cut::Cut(double factor, double floor, bool stop_at_floor)
    : factor_(factor),
      floor_(checked_at_least("Cut: floor", floor, 0)),
      stop_at_floor_(stop_at_floor) {
  if (!(factor > 0 && factor < 1)) refuse("Cut: factor", "be above 0 and below 1", factor);
}

std::string Cut::text() const {
  return "Cut(" + number_text(factor_) + option_text("floor", floor_, 0) +
         (stop_at_floor_ ? ", stop_at_floor=True)" : ")");
}

Anneal::Anneal(std::int64_t steps, Shape shape)
    : steps_(checked_count("Anneal: steps", steps, 1)), shape_(shape) {
  if (shape == Shape::geometric) refuse("Anneal: shape", "be able to reach 0", "'geometric'");
}

std::string Anneal::text() const {
  return "Anneal(" + std::to_string(steps_) +
         (shape_ == Shape::linear ? "" : ", shape=" + quoted_text(name_of(shape_))) + ")";
}

}  // namespace paceline
