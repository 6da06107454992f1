#pragma once

#include "api/options.h"
#include "bindings.h"

namespace lathe::python {

// Turns keyword arguments into the options of one part of the API. With `hardware`, the device's keywords go
// there. None leaves an option at its default. An unknown keyword or a wrong type raises TypeError.
api::Options read_keywords(const nb::dict& given, api::OptionsOf part, api::Hardware* hardware = nullptr);

}  // namespace lathe::python
