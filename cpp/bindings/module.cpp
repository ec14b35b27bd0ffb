#include "bindings.hpp"

PYBIND11_MODULE(_core, module) {
  namespace bindings = paceline::bindings;
  pybind11::options options;
  options.disable_function_signatures();  // The docstrings carry ones that `inspect` can read.

  module.doc() = "The compiled part of paceline. Import its names from `paceline`.";
  module.attr("__version__") = PACELINE_VERSION;
  module.attr("__all__") = pybind11::list();
  bindings::bind_schedules(module);
  bindings::bind_detectors(module);
  bindings::bind_counts(module);
  bindings::bind_rules(module);
  bindings::bind_controller(module);
  bindings::bind_controller_handle(module);
  bindings::bind_rate_writer(module);
  bindings::bind_stepper(module);
}
