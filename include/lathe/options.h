#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace lathe::api {

// Any option of the command line, by its flag's name: {"top-k", 40}, {"schedule", "wsd"} or
// {"lora-targets", {"q_proj", "v_proj"}}. "top_k" and "--top-k" work too. An unknown name, or a value of the
// wrong type, is refused with InputError.
struct Option {
  using Value = std::variant<bool, int64_t, uint64_t, double, std::string, std::vector<std::string>>;

  Option(std::string name, Value value) : name(std::move(name)), value(std::move(value)) {}
  Option(std::string name, std::initializer_list<std::string> list)
      : name(std::move(name)), value(std::vector<std::string>(list)) {}

  std::string name;
  Value value;
};

// They are applied in order, after the typed fields of the struct that holds them.
using Options = std::vector<Option>;

}  // namespace lathe::api
