#pragma once

#include <cmath>
#include <optional>
#include <set>
#include <string>

#include "core/json.h"
#include "server/api_error.h"

namespace lathe::server {

// Typed access to a request's JSON object, which must outlive this. Errors name the parameter. Null counts as
// absent.
class Parameters {
 public:
  explicit Parameters(const Json& object, std::string prefix = {})
      : object_(object), prefix_(std::move(prefix)) {}

  [[noreturn]] void refuse(const std::string& name, std::string_view why,
                           const char* code = "invalid_value") const {
    throw ApiError(400, fmt::format("{}{}: {}", prefix_, name, why), code, prefix_ + name);
  }

  const Json* find(const std::string& name) {
    known_.insert(name);
    const auto found = object_.find(name);
    return found == object_.end() || found->is_null() ? nullptr : &*found;
  }

  const Json& require(const std::string& name) {
    const Json* value = find(name);
    if (value == nullptr) refuse(name, "this parameter is required.", "missing_required_parameter");
    return *value;
  }

  bool flag(const std::string& name) {
    const Json* value = find(name);
    if (value && !value->is_boolean()) refuse(name, "expected true or false.");
    return value && value->get<bool>();
  }

  std::optional<std::string> text(const std::string& name) {
    const Json* value = find(name);
    if (value && !value->is_string()) refuse(name, "expected a string.");
    return value ? std::optional(value->get<std::string>()) : std::nullopt;
  }

  template <class T>
  std::optional<T> number(const std::string& name, T least, T most) {
    constexpr bool kWhole = std::is_integral_v<T>;
    const Json* value = find(name);
    if (value == nullptr) return {};
    const double given = value->is_number() ? value->get<double>() : NAN;
    if (!(given >= static_cast<double>(least) && given <= static_cast<double>(most)) ||
        (kWhole && given != std::floor(given)))
      refuse(name, fmt::format("expected a {}number from {} to {}.", kWhole ? "whole " : "", least, most));
    return static_cast<T>(given);
  }

  // For a parameter that Lathe lacks: only the value that changes nothing passes.
  void allow_only(const std::string& name, const Json& neutral) {
    if (const Json* value = find(name); value && *value != neutral)
      refuse(name, fmt::format("Lathe supports only {}.", to_line(neutral)), "unsupported_value");
  }

  // Refuses whatever nobody has asked for, since it might have been meant to change the result.
  void refuse_the_rest() const {
    for (const auto& item : object_.items()) {
      if (!item.value().is_null() && !known_.contains(item.key()))
        refuse(item.key(), "Lathe does not support this parameter here. Leave it out.",
               "unsupported_parameter");
    }
  }

 private:
  const Json& object_;
  std::string prefix_;
  std::set<std::string> known_;
};

}  // namespace lathe::server
