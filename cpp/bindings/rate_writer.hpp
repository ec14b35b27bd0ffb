// Writes a controller's rates, and other scheduled values, into optimizers' parameter groups.
#pragma once

#include "convert.hpp"

namespace paceline::bindings {

class RateWriter {
 public:
  // The arguments are described in python/paceline/_core.pyi.
  RateWriter(py::handle optimizers, py::handle groups, py::handle extras);

  // False, with nothing written, if the optimizers' groups are no longer these, or if something
  // else has written a rate. The host then makes a new writer.
  bool write(const Controller& controller);

  py::list rates() const;        // Those last written.
  py::list overwritten() const;  // The indices of the groups that hold another rate than that.

  void each_object(const ObjectVisitor& visit) const;
  std::string text() const { return "RateWriter(" + std::to_string(groups_.size()) + " groups)"; }

 private:
  struct Group {
    py::object dict;
    double ratio;
    std::optional<Schedule> own;  // In place of the ratio.
    py::object tensor;            // None, or what the rate is filled into.
    py::object written;           // Null before the first write.
    double rate;
    std::int64_t tensor_version;
  };

  struct Extra {
    py::object dict, key;
    std::optional<std::int64_t> position;  // In a tuple, as for betas.
    Schedule schedule;
    py::object tensor;
  };

  bool has_same_groups() const;
  static bool is_as_written(const Group& group);
  static void write_rate(Group& group, double rate);
  static void write_extra(const Extra& extra, std::int64_t step);

  // Their lengths never change, so Python code that a write calls cannot move their items.
  std::vector<py::object> optimizers_;
  std::vector<Group> groups_;
  std::vector<Extra> extras_;
};

}  // namespace paceline::bindings
