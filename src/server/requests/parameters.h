#pragma once

#include <cmath>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/json.h"
#include "server/api_error.h"
#include "server/catalog.h"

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

  bool flag(const std::string& name, bool fallback = false) {
    const Json* value = find(name);
    if (value && !value->is_boolean()) refuse(name, "expected true or false.");
    return value ? value->get<bool>() : fallback;
  }

  std::optional<std::string> text(const std::string& name) {
    const Json* value = find(name);
    if (value && !value->is_string()) refuse(name, "expected a string.");
    return value ? std::optional(value->get<std::string>()) : std::nullopt;
  }

  // The parameters inside an object.
  std::optional<Parameters> object(const std::string& name) {
    const Json* value = find(name);
    if (value && !value->is_object()) refuse(name, "expected an object.");
    return value ? std::optional(Parameters(*value, prefix_ + name + ".")) : std::nullopt;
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

  // For parameters that change no token.
  void ignore(std::initializer_list<const char*> names) { known_.insert(names.begin(), names.end()); }

  // Runs `read`, and blames the parameter for any InputError.
  template <class Read>
  auto blaming(const std::string& name, const Read& read) const {
    try {
      return read();
    } catch (const InputError& error) {
      throw ApiError(400, error.what(), "invalid_value", prefix_ + name);
    }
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

// A JSON object within the limits. Throws InputError.
Json parse_body(const std::string& body);

// The number of the adapter that "model" names.
int32_t read_adapter(Parameters& parameters, const Catalog& catalog);

// `given` is the parameter `name`, or one of its items.
std::vector<TokenId> read_ids(const Parameters& parameters, const std::string& name, const Json& given,
                              const Model& model);

}  // namespace lathe::server
