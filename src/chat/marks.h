#pragma once

#include <optional>
#include <string_view>

#include "core/json_fwd.h"

// How trainers mark what is to be learnt, and how much.
namespace lathe {

// True or false, as JSON, a table or a number spells it.
std::optional<bool> truth_of(const Json& value);

// A number from 0 up, or true or false. `name` is for errors.
float weight_of(const Json& value, std::string_view name);

// Whether `key` says if something is trained, as "train" and "loss_mask" do, and then what it says. A value
// that is neither true nor false makes it no mark.
std::optional<bool> trains_by_mark(std::string_view key, const Json& value);

// The same for a message's keys, which may also give it a weight.
std::optional<float> weight_by_mark(std::string_view key, const Json& value);

// Refuses a mark on a content part or a call: that would need spans which survive the template.
void refuse_partial_marks(const Json& part);

}  // namespace lathe
