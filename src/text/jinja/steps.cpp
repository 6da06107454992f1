#include "text/jinja/steps.h"

#include "core/error.h"

namespace lathe::jinja {
namespace {

#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
constexpr int64_t kMaxSteps = 20'000;  // or a few endless loops would take all of the fuzzer's time
#else
constexpr int64_t kMaxSteps = 50'000'000;
#endif

thread_local int64_t steps_left = INT64_MAX;

}  // namespace

StepBudget::StepBudget() { steps_left = kMaxSteps; }
StepBudget::~StepBudget() { steps_left = INT64_MAX; }

void spend(int64_t steps) {
  if ((steps_left -= steps) < 0) fail_input("the template takes more than {} steps", kMaxSteps);
}

void spend_on_search(std::string_view text, std::string_view part) {
  constexpr int64_t kComparedPerStep = 2048;
  if (part.size() < text.size())
    spend((std::ssize(text) - std::ssize(part)) * std::ssize(part) / kComparedPerStep);
}

}  // namespace lathe::jinja
