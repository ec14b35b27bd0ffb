#include "paceline/stats/line_fit.hpp"

#include <cmath>

#include "arguments.hpp"

namespace paceline::detail {
namespace {

double normal_tail(double z) { return 0.5 * std::erfc(z / std::sqrt(2.0)); }

}  // namespace

double LineFit::probability_of_rise(const Moments& moments, Walk walk) const {
  const Line line = fit(moments, walk);
  if (!std::isfinite(line.cost)) return 0.5;
  const double error = std::sqrt(std::fmax(line.cost, 0) / ((count_ - 2) * spread_));
  if (error == 0) return line.slope > 0 ? 1 : line.slope < 0 ? 0 : 0.5;
  return normal_tail(-line.slope / error);
}

double squared_z(const char* what, double confidence) {
  if (!(confidence > 0.5 && confidence < 1)) {
    refuse(what, "be above 0.5 and below 1", confidence);
  }
  // Newton's method climbs the convex tail from the left, and so never overshoots.
  constexpr double kSqrtTwoPi = 2.5066282746310002;
  double z = 0;
  for (int round = 0; round < 100; ++round) {
    const double move = (normal_tail(z) - (1 - confidence)) * kSqrtTwoPi * std::exp(0.5 * z * z);
    z += move;
    if (move <= 1e-9 * z) break;
  }
  return z * z;
}

double kept_count(double count, double trim) { return std::round((count - 1) * (1 - trim)) + 1; }

}  // namespace paceline::detail
