#pragma once

#include <string_view>
#include <vector>

#include "text/jinja/steps.h"
#include "text/jinja/value.h"

namespace lathe::jinja {

// A filter, test or method.
struct Builtin {
  std::string_view name;
  std::vector<std::string_view> parameters;  // {"*"} takes whatever it is given
  Value (*function)(const Value& self, const Arguments& arguments);

  Value operator()(const Value& self, Arguments arguments) const {
    if (parameters.empty() || parameters[0] != "*") arguments.bind(name, parameters);
    spend(self.shallow_cost());
    for (const Value& argument : arguments.positional) spend(argument.deep_cost());
    spend(std::ssize(arguments.named));
    return function(self, arguments);
  }
};

// Null if there is none of that name.
const Builtin* find_builtin(const std::vector<Builtin>& table, std::string_view name);

// These throw InputError if there is none of that name.
const Builtin& filter_named(std::string_view name);
const Builtin& test_named(std::string_view name);

// The method bound to `self`; undefined if there is none.
Value find_method(const Value& self, std::string_view name);

// A dict's entries as (key, value) tuples.
List entries(const Value& dict);

}  // namespace lathe::jinja
