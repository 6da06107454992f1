#pragma once

#include <cstdint>
#include <string_view>

// Everything that takes time or memory in a rendering is counted in steps, so that one limit bounds both. A
// step is the evaluation of one node, or a comparable amount of copying or comparing.
namespace lathe::jinja {

inline constexpr int64_t kBytesPerStep = 32;

// While one exists, spend() on its thread counts against it.
class StepBudget {
 public:
  StepBudget();
  StepBudget(const StepBudget&) = delete;
  StepBudget& operator=(const StepBudget&) = delete;
  ~StepBudget();
};

// Throws InputError once the budget is used up.
void spend(int64_t steps);
// At worst, a search compares all of `part` at every place in `text`.
void spend_on_search(std::string_view text, std::string_view part);

}  // namespace lathe::jinja
