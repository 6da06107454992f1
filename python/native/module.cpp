#include <unistd.h>

#include "bindings.h"
#include "core/progress.h"
#include "lathe/error.h"
#include "lathe/version.h"

namespace lathe::python {

std::vector<Bindings::Define>& Bindings::all() {
  static std::vector<Define> list;
  return list;
}

GilRelease::~GilRelease() {
  try {
    PyEval_RestoreThread(state_);
  } catch (...) {
    // A Python that is shutting down unwinds the thread, which would abort the process from a destructor.
    for (;;) ::pause();
  }
}

api::Poll signal_poll() {
  if (::gettid() != ::getpid()) return {};  // handlers run on the main thread only
  // A busy Python thread can hold on to the GIL for 5 ms, which is as long as a decoding step.
  constexpr double kInterval = 0.05;
  return [clock = Stopwatch()]() mutable {
    if (clock.seconds() < kInterval) return;
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    clock = {};
  };
}

}  // namespace lathe::python

NB_MODULE(_native, module) {
  namespace nb = nanobind;
  // Daemon threads and reference cycles may keep a model until the process ends.
  nb::set_leak_warnings(false);
  const nb::exception<lathe::Error> error(module, "Error");
  const nb::exception<lathe::InputError> input_error(
      module, "InputError", nb::make_tuple(nb::handle(error), nb::handle(PyExc_ValueError)));
  error.attr("__module__") = "lathe";
  input_error.attr("__module__") = "lathe";
  module.attr("version") = lathe::version();
  for (const auto define : lathe::python::Bindings::all()) define(module);
}
