#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

namespace paceline::detail {

// The latest `capacity` values. It fills from slot 0.
class Ring {
 public:
  explicit Ring(std::size_t capacity) : slots_(capacity) {}

  void push(double value) {
    slots_[head_] = value;
    if (++head_ == capacity()) {
      head_ = 0;
      full_ = true;
    }
  }

  // Requires that they stop short of the last slot.
  void push(const double* values, std::size_t count) {
    std::copy_n(values, count, slots_.data() + head_);
    head_ += count;
  }

  void clear() {
    head_ = 0;
    full_ = false;
  }

  std::size_t capacity() const { return slots_.size(); }
  std::size_t size() const { return full_ ? capacity() : head_; }
  bool full() const { return full_; }
  std::size_t head() const { return head_; }  // The slot that the next value goes to.
  double operator[](std::size_t slot) const { return slots_[slot]; }

  // The values, oldest first, each multiplied by `sign`.
  std::vector<double> in_order(double sign = 1) const {
    std::vector<double> values(size());
    std::rotate_copy(slots_.data(), slots_.data() + head_, slots_.data() + size(), values.data());
    for (double& value : values) value *= sign;
    return values;
  }

 private:
  std::vector<double> slots_;
  std::size_t head_ = 0;
  bool full_ = false;
};

}  // namespace paceline::detail
