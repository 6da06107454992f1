#include "check/self_check.h"

#include <cmath>
#include <cstdlib>
#include <exception>

namespace lathe {
namespace {

class ScopedVariable {
 public:
  ScopedVariable(std::string name, const std::string& value) : name_(std::move(name)) {
    if (const char* held = std::getenv(name_.c_str())) before_ = held;
    ::setenv(name_.c_str(), value.c_str(), 1);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { before_ ? ::setenv(name_.c_str(), before_->c_str(), 1) : ::unsetenv(name_.c_str()); }

 private:
  std::string name_;
  std::optional<std::string> before_;
};

TrialResult attempt(const Trial& trial, const OpenDevice& open) {
  try {
    return {trial, relative_error(trial, *open(trial.compute_dtype))};
  } catch (const std::exception& error) {
    return {trial, NAN, error.what()};
  }
}

}  // namespace

TrialResult run_trial(const Trial& trial, const OpenDevice& open, const std::vector<FastPath>& fast_paths) {
  TrialResult result = attempt(trial, open);
  for (auto path = fast_paths.begin(); path != fast_paths.end() && !result.passed() && !result.culprit;
       ++path) {
    const ScopedVariable off(path->variable, path->value);
    if (attempt(trial, open).passed()) result.culprit = *path;
  }
  return result;
}

}  // namespace lathe
