#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/json_fwd.h"
#include "data/readers/read_options.h"

namespace lathe {

constexpr const char* kFirstInstance = "instances.0.output";  // Self-Instruct's

// Which fields of a row hold what. `second` is empty where one field holds everything.
struct RowShape {
  std::string kind;  // as Dataset::kind
  std::string first;
  std::string second;
  bool detected = true;  // `first` is; only then are fields such as "system" read without being named
  RowKeys named = {};
  bool may_be_padded = false;          // Arrow gives the objects of a column the same keys, and fills in null
  std::string rival = {}, label = {};  // in a preference row, the other answer, or the verdict on this one

  bool is_chat() const { return kind == "messages" || kind == "sharegpt"; }
};

// Whether any reader looks for this key by default. `plain` is its plain_name().
bool is_known_key(std::string_view plain);

RowShape find_example_shape(const Json& row, const RowKeys& keys);

// Refuses a row that has the keys of a richer shape too: reading it as `shape` would drop them silently.
void check_same_shape(const Json& row, const RowShape& shape);

// The shape of a row that needs no answer; `second` is empty if it has none. Empty if no key is known.
std::optional<RowShape> find_prompt_shape(const Json& row, const RowKeys& keys);

// Self-Instruct's input, which training reads and a prompt leaves out.
bool has_instance_input(const Json& row);

}  // namespace lathe
