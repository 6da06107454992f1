#pragma once

#include <nanobind/nanobind.h>

#include <vector>

#include "lathe/model.h"

namespace lathe::python {

namespace nb = nanobind;

// A source file adds to the module by defining one of these at namespace scope.
class Bindings {
 public:
  using Define = void (*)(nb::module_& module);

  explicit Bindings(Define define) { all().push_back(define); }
  static std::vector<Define>& all();
};

// For work that runs without the GIL: now and then it runs Python's signal handlers, and throws what they
// raise.
api::Poll signal_poll();

// Unlike nanobind's guard, this lets the process end well while a daemon thread is at work.
class GilRelease {
 public:
  GilRelease() = default;
  GilRelease(const GilRelease&) = delete;
  GilRelease& operator=(const GilRelease&) = delete;
  ~GilRelease();

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

template <class Work>
auto without_gil(const Work& work) {
  const GilRelease released;
  return work();
}

}  // namespace lathe::python
