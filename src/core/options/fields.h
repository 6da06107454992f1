#pragma once

#include <string_view>
#include <utility>

#include "core/options/field.h"

namespace lathe {

// A table of options. Each options struct has one function that adds its members to a table. The flags,
// --config, the C++ and Python options, the server's parameters and the resume settings all read that table.
// The variables must outlive it.
class Fields {
 public:
  template <class T>
  using Choices = std::vector<std::pair<std::string, T>>;

  Fields() = default;
  // Checks may refer to the table itself.
  Fields(const Fields&) = delete;
  Fields& operator=(const Fields&) = delete;

  // The section of the help that the next entries go to. One without a title is left out of the help.
  void group(const std::string& title) { group_ = title; }

  Field& add(const std::string& name, bool& value, const std::string& help);
  // Giving the option makes the value false.
  Field& add_negated(const std::string& name, bool& value, const std::string& help);
  Field& add(const std::string& name, std::string& value, const std::string& help);
  Field& add(const std::string& name, std::optional<std::string>& value, const std::string& help);
  Field& add(const std::string& name, std::filesystem::path& value, const std::string& help);
  Field& add(const std::string& name, uint64_t& value, const std::string& help);
  Field& add(const std::string& name, int& value, Range range, const std::string& help);
  Field& add(const std::string& name, int64_t& value, Range range, const std::string& help);
  Field& add(const std::string& name, double& value, Range range, const std::string& help);
  Field& add(const std::string& name, std::optional<int64_t>& value, Range range, const std::string& help);
  Field& add(const std::string& name, std::optional<double>& value, Range range, const std::string& help);

  // Lists, in ListStyle::repeated, ListStyle::commas and, for the rest, ListStyle::spaces.
  Field& add(const std::string& name, std::vector<std::string>& values, const std::string& help);
  Field& add_words(const std::string& name, std::vector<std::string>& values, const std::string& help);
  Field& add(const std::string& name, std::vector<std::filesystem::path>& paths, const std::string& help);
  Field& add_list(const std::string& name, Field::Variable values, const std::string& value_name,
                  const std::string& help);

  // With `bare`, the flag may stand alone or be true, which means that choice. False means the first choice.
  template <class Variable, class T = Variable>
  Field& choice(const std::string& name, Variable& value, const Choices<T>& choices, const std::string& help,
                const std::string& bare = {}) {
    std::vector<std::string> words;
    words.reserve(choices.size());
    for (const auto& entry : choices) words.push_back(entry.first);
    std::function<bool(size_t)> is_chosen;
    if constexpr (requires { value == choices[0].second; })
      is_chosen = [&value, choices](size_t index) { return value == choices[index].second; };
    return add_choice(
        name, words, help, bare, [&value, choices](size_t index) { value = choices[index].second; },
        is_chosen);
  }

  // The entry added last must be given on the command line.
  void required() { fields_.back().is_required = true; }
  // A check across several options, which resolve() runs. It throws InputError.
  void add_check(std::function<void()> check) { checks_.push_back(std::move(check)); }
  void remove(std::string_view name);

  // By flag or by keyword: "--top-k", "top-k" and "top_k" are the same. Null if there is none.
  Field* find(std::string_view name);
  auto begin() { return fields_.begin(); }
  auto end() { return fields_.end(); }

  // Call it once the values and their origins are set. A unit that was given directly replaces the config
  // file's units of the same quantity. Then options that have no effect are refused, and the checks run.
  void resolve();
  // Throws InputError if a quantity is set in two units.
  void refuse_several_units() const;
  // Of the entries that may not change freely.
  Settings settings() const;

 private:
  Field& append(const std::string& name, Field::Variable variable, FieldType type,
                const std::string& value_name, const std::string& help, Range range = {});
  Field& add_choice(const std::string& name, const std::vector<std::string>& words, const std::string& help,
                    const std::string& bare, const std::function<void(size_t)>& choose,
                    const std::function<bool(size_t)>& is_chosen);

  std::vector<Field> fields_;
  std::vector<std::function<void()>> checks_;
  std::string group_ = "Options";
};

}  // namespace lathe
