#include "chat/marks.h"

#include "core/ascii.h"
#include "core/error.h"
#include "core/json.h"
#include "formats/fields.h"

namespace lathe {
namespace {

std::string scalar_text(const Json& value) {
  if (value.is_structured()) return "";
  return lower_case(trimmed(value.is_string() ? value.get<std::string>() : to_line(value)));
}

}  // namespace

std::optional<bool> truth_of(const Json& value) {
  const std::string text = scalar_text(value);
  if (is_one_of(text, {"true", "1", "1.0"})) return true;
  if (is_one_of(text, {"false", "0", "0.0"})) return false;
  return {};
}

float weight_of(const Json& value, std::string_view name) {
  constexpr double kMost = 1e9;
  if (const auto truth = truth_of(value)) return *truth ? 1 : 0;
  const auto number = parse_number<double>(scalar_text(value));
  if (number && *number >= 0 && *number <= kMost) return static_cast<float>(*number);
  fail_input("\"{}\" is {:.60}. Give a weight from 0 to {:g}, where 0 means that it is not trained.", name,
             to_line(value), kMost);
}

std::optional<bool> trains_by_mark(std::string_view key, const Json& value) {
  const std::string plain = plain_name(key);
  if (plain == "lossmask" && value.is_array() && !value.empty())
    fail_input(
        "\"{}\" is a list, which Lathe cannot match to turns. Give each bad answer \"weight\": 0, and remove "
        "it.",
        key);
  // A loss with a decimal point was measured.
  if (plain == "loss" && scalar_text(value).find('.') != std::string::npos) return {};
  if (is_one_of(plain, {"train", "training", "trainable", "dotrain", "learn", "loss", "lossmask",
                        "steplossmask", "computeloss", "calculateloss", "ktotag"}))
    return truth_of(value);
  if (!is_one_of(plain, {"masked", "ignoreloss", "skiploss", "noloss"})) return {};
  const auto is_masked = truth_of(value);
  return is_masked ? std::optional(!*is_masked) : std::nullopt;
}

std::optional<float> weight_by_mark(std::string_view key, const Json& value) {
  const std::string plain = plain_name(key);
  if (is_one_of(plain, {"weight", "lossweight", "lossscale"})) return weight_of(value, key);
  const auto trains = plain == "label" ? truth_of(value) : trains_by_mark(key, value);
  if (trains) return *trains ? 1.0f : 0.0f;
  return plain == "lossmask" ? std::optional(weight_of(value, key)) : std::nullopt;
}

void refuse_partial_marks(const Json& part) {
  if (!part.is_object()) return;
  for (const auto& [key, value] : part.items()) {
    if (!value.is_null() && weight_by_mark(key, value).value_or(1) != 1)
      fail_input("\"{}\" marks a part of this message. Lathe trains whole turns, so mark the message itself.",
                 key);
  }
}

}  // namespace lathe
