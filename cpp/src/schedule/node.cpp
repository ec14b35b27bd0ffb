#include "schedule/node.hpp"

#include <algorithm>

#include "arguments.hpp"

namespace paceline {
namespace {

void check_size(std::size_t size, std::size_t limit, const char* unit) {
  if (size > limit) {
    refuse("a schedule", "have at most " + std::to_string(limit) + unit, std::to_string(size));
  }
}

}  // namespace

void Node::count_child(const Schedule& child) {
  depth_ = std::max(depth_, child.node().depth_ + 1);
  nodes_ += child.node().nodes_;
  check_size(depth_, kMaxDepth, " levels of nesting");
  check_size(nodes_, kMaxNodes, " nodes, counted with repeats");
  count_knots(child.node().knots_);
  if (!mistake_) mistake_ = child.mistake();
}

void Node::count_knots(std::size_t knots) {
  knots_ += knots;
  check_size(knots_, kMaxKnots, " knots in all");
}

void write_argument(const Schedule& schedule, std::string& text) {
  if (const double* number = schedule.node().number()) {
    text += number_text(*number);
  } else {
    schedule.node().write(text);
  }
}

}  // namespace paceline
