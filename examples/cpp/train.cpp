// The core without Python: a warm-up, and then cuts on a loss that never falls.
#include <iostream>
#include <paceline/paceline.hpp>

int main() {
  using namespace paceline;
  const Rule on_plateau(Trend(50), Cut(0.1, /*floor=*/1e-3, /*stop_at_floor=*/true));
  Controller controller(piecewise({{0, 0}, {100, 0.1}}), {on_plateau});

  while (!controller.stopped()) {
    const double loss = 1.0;  // One update at controller.rate() would go here.
    controller.advance(loss);
  }
  for (const Event& event : controller.events()) {
    std::cout << "step " << event.step << ": " << event.kind << ", rate " << event.new_rate << '\n';
  }
}
