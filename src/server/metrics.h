#pragma once

#include <array>
#include <map>
#include <string>

#include "generate/generator.h"

namespace lathe::server {

class Histogram {
 public:
  void add(double seconds);
  std::string lines(std::string_view name) const;

 private:
  static constexpr std::array kBounds{0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0};

  std::array<int64_t, kBounds.size()> within_{};
  int64_t count_ = 0;
  double sum_ = 0;
};

struct Metrics {
  GeneratorLoad load;
  int64_t held_requests = 0, cancelled_requests = 0;
  int64_t prompt_tokens = 0, generated_tokens = 0;
  std::map<int, int64_t> answers;  // by status
  Histogram first_token, duration;

  // In Prometheus' text format.
  std::string text() const;
};

}  // namespace lathe::server
