// The members of a Controller that only paceline's own Python uses.
#pragma once

#include "convert.hpp"

namespace paceline::bindings {

class ControllerHandle {
 public:
  explicit ControllerHandle(py::object controller) : controller_(std::move(controller)) {
    if (!Box<Controller>::find(controller_)) refuse_type("controller", "a Controller", controller_);
  }

  Controller& operator*() const { return Box<Controller>::of(controller_.ptr()); }
  Controller* operator->() const { return &**this; }
  std::string text() const { return "ControllerHandle(" + (*this)->text() + ")"; }

 private:
  py::object controller_;
};

}  // namespace paceline::bindings
