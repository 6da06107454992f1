#pragma once

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <utility>

#include "bindings.h"
#include "lathe/lathe.h"

// From Python's values to those of the C++ interface.
namespace lathe::python {

[[noreturn]] inline void refuse_type(const std::string& subject, nb::handle value) {
  throw nb::type_error((subject + " " + std::string(nb::repr(value).c_str()).substr(0, 80)).c_str());
}

// A list of ints, or an array that DLPack can hand over.
inline api::Tokens tokens_of(nb::handle value) {
  api::Tokens tokens;
  const auto copy_array = [&]<class T>(T) {
    nb::ndarray<const T, nb::ndim<1>, nb::device::cpu> array;
    if (!nb::try_cast(value, array, false)) return false;
    for (size_t i = 0; i < array.shape(0); ++i) {
      if (!std::in_range<int32_t>(array(i)))
        throw InputError(std::to_string(array(i)) + " is not a token id.");
      tokens.push_back(static_cast<int32_t>(array(i)));
    }
    return true;
  };
  if (nb::hasattr(value, "__dlpack__") ? copy_array(int64_t{}) || copy_array(int32_t{})
                                       : nb::try_cast(value, tokens))
    return tokens;
  refuse_type("token ids are a list of ints, or a one-dimensional int32 or int64 array on the CPU, not",
              value);
}

inline std::vector<api::Tokens> each_as_tokens(const nb::list& values) {
  std::vector<api::Tokens> all;
  for (const nb::handle value : values) all.push_back(tokens_of(value));
  return all;
}

}  // namespace lathe::python
