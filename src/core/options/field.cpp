#include "core/options/field.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace lathe {
namespace {

// The choice that `word` stands for.
const std::string& chosen_word(const Field& field, const std::string& word) {
  if (!field.bare.empty() && (word.empty() || word == "true")) return field.bare;
  if (!field.bare.empty() && word == "false") return field.choices.front();
  if (std::find(field.choices.begin(), field.choices.end(), word) != field.choices.end()) return word;
  fail_input("{} {}: expected one of {}.{}", field.name, word, fmt::join(field.choices, ", "),
             suggestion(word, field.choices));
}

struct FieldWriter {
  const Field& field;
  const std::vector<std::string>& words;

  int64_t whole() const { return parse_whole(field.name, words.back(), field.range); }
  double real() const { return parse_real(field.name, words.back(), field.range); }

  void operator()(bool* to) const { *to = (words.back() == "true") != field.is_negated; }
  void operator()(int* to) const { *to = static_cast<int>(whole()); }
  void operator()(int64_t* to) const { *to = whole(); }
  void operator()(std::optional<int64_t>* to) const { *to = whole(); }
  void operator()(uint64_t* to) const { *to = parse_unsigned(field.name, words.back()); }
  void operator()(double* to) const { *to = real(); }
  void operator()(std::optional<double>* to) const { *to = real(); }
  void operator()(std::string* to) const { *to = words.back(); }
  void operator()(std::optional<std::string>* to) const { *to = words.back(); }
  void operator()(std::filesystem::path* to) const { *to = words.back(); }
  void operator()(std::vector<std::string>* to) const { *to = words; }
  void operator()(const Field::Custom& to) const {
    to.set(field.type == FieldType::choice ? std::vector{chosen_word(field, words.back())} : words);
  }
};

struct FieldReader {
  const Field& field;

  template <class T>
  std::string operator()(T* from) const {
    return fmt::format("{}", *from);
  }
  template <class T>
  std::string operator()(std::optional<T>* from) const {
    return *from ? fmt::format("{}", **from) : field.unset_word;
  }
  std::string operator()(bool* from) const { return *from != field.is_negated ? "true" : "false"; }
  std::string operator()(std::filesystem::path* from) const { return from->string(); }
  std::string operator()(std::vector<std::string>* from) const {
    return fmt::format("{}", fmt::join(*from, " "));
  }
  std::string operator()(const Field::Custom& from) const {
    return from.text ? from.text().value_or(field.unset_word) : field.unset_word;
  }
};

}  // namespace

Field& Field::resume(Resume rule) {
  if (const auto* custom = std::get_if<Custom>(&variable); custom && !custom->text)
    fail("{} has no text to compare on resuming. Give its type an operator==.", name);
  on_resume = rule;
  return *this;
}

Field& Field::for_trainer() {
  is_for_trainer = true;
  return *this;
}

Field& Field::only_if(std::function<bool()> condition, std::string otherwise) {
  applies = std::move(condition);
  situation = std::move(otherwise);
  return *this;
}

Field& Field::unit_of(std::string what) {
  quantity = std::move(what);
  return *this;
}

Field& Field::stored_as(std::function<std::string()> spelling) {
  stored_text = std::move(spelling);
  return *this;
}

Field& Field::unset_as(std::string word) {
  unset_word = std::move(word);
  return *this;
}

Field& Field::path_like() {
  is_path = true;
  return *this;
}

Field& Field::internal() {
  is_internal = true;
  return *this;
}

std::string Field::keyword() const {
  std::string word = name.substr(name.find_first_not_of('-'));
  std::replace(word.begin(), word.end(), '-', '_');
  return word;
}

void Field::set(const std::vector<std::string>& words) const {
  if (type != FieldType::list && words.empty()) fail_input("{} needs a value.", name);
  std::visit(FieldWriter{*this, words}, variable);
}

void Field::reset() const {
  if (const auto* whole = std::get_if<std::optional<int64_t>*>(&variable)) return (*whole)->reset();
  std::get<std::optional<double>*>(variable)->reset();
}

std::string Field::text() const { return std::visit(FieldReader{*this}, variable); }

}  // namespace lathe
