// The side of a Controller that only the Python driver uses. controller.hpp says what each part
// does.
#pragma once

#include "convert.hpp"

namespace paceline::bindings {

class Reins {
 public:
  explicit Reins(py::object controller) : controller_(std::move(controller)) {
    if (!Box<Controller>::find(controller_)) refuse_type("controller", "a Controller", controller_);
  }

  Controller* operator->() const { return &Box<Controller>::of(controller_.ptr()); }
  std::string text() const { return "Reins(" + (*this)->text() + ")"; }

  std::int64_t ticks() const { return (*this)->updates() + (*this)->skipped(); }

  // These two make one update, and say whether the driver need only pass the next rate on.
  bool step(std::optional<double> loss, std::int64_t by) const {
    (*this)->advance(loss, by);
    (*this)->is_driven = true;
    return (*this)->missing_losses() == 0 && !(*this)->has_news();
  }

  bool defer(std::int64_t by, std::int64_t period) const {
    (*this)->advance_ahead(by);
    (*this)->is_driven = true;
    return ticks() % period != 0 && !(*this)->has_news();
  }

 private:
  py::object controller_;
};

}  // namespace paceline::bindings
