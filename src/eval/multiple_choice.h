#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "data/examples/rows.h"

// Rows that carry their own choices, as those of MMLU, ARC and HellaSwag do.
namespace lathe {

// How an answer can name a choice, in order of preference.
constexpr std::array<const char*, 5> kAnswerForms{"the choices' labels", "letters", "indexes from 0",
                                                  "the choices' texts", "indexes from 1"};

// For each of those forms, the choice that an answer names if it is read that way.
using AnswerReadings = std::array<std::optional<size_t>, kAnswerForms.size()>;

struct ChoiceShape {
  RowShape prompt;
  std::vector<std::string> choice_keys;
  std::string answer_key;
};

struct ChoiceRow {
  RowContent prompt;
  std::vector<std::string> choices;
  AnswerReadings answer;
};

// Empty if no `choice_keys` are given and the row has none of the usual ones.
std::optional<ChoiceShape> find_choice_shape(const Json& row, const RowKeys& keys,
                                             const std::vector<std::string>& choice_keys);

// With `letters`, the prompt lists the choices as MMLU's usual prompt does, and their letters replace them.
ChoiceRow read_choice_row(const Json& row, const ChoiceShape& shape, bool letters);

// Finds the one form in which a file gives its answers. A single row cannot tell: "2" may be an index or the
// text of a choice, and so may "A".
class AnswerForm {
 public:
  // Throws InputError if no form fits this row and those before it.
  void add(const AnswerReadings& answer, const std::string& place);
  // An index into kAnswerForms. Warns if another form fits every row too, and gives other answers.
  size_t settle(const std::string& file) const;

 private:
  std::vector<AnswerReadings> answers_;
  std::array<bool, kAnswerForms.size()> is_ruled_out_{};
};

}  // namespace lathe
