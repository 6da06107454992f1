#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/options/settings.h"
#include "core/options/words.h"

namespace lathe {

enum class FieldType : uint8_t { boolean, integer, real, text, choice, list };

// How the command line spells a list.
enum class ListStyle : uint8_t {
  repeated,  // --stop a --stop b
  commas,    // --lora-targets a,b or --lora-targets a b
  spaces,    // --data a b; if the flag is repeated, the last one counts
};

// Where a field's value came from.
enum class Origin : uint8_t { unset, config_file, direct };

// One option: its name, the variable that holds it, and what every front end needs to know about it.
// Fields::add() makes one, and the methods that return Field& refine it.
struct Field {
  // For a variable of any other type.
  struct Custom {
    std::function<void(const std::vector<std::string>&)> set;
    std::function<std::optional<std::string>()> text;  // gives nothing while the variable is unset
  };
  using Variable = std::variant<bool*, int*, int64_t*, uint64_t*, double*, std::optional<int64_t>*,
                                std::optional<double>*, std::string*, std::optional<std::string>*,
                                std::filesystem::path*, std::vector<std::string>*, Custom>;

  // What resuming and ranks check. Without this call, the option may change freely.
  Field& resume(Resume rule);
  // The API's Trainer takes it too. Without this call, only a whole run does, and a Trainer refuses it.
  Field& for_trainer();
  // While `applies` is false, giving the option is an error: it "has no effect `situation`".
  Field& only_if(std::function<bool()> applies, std::string situation);
  // It is one of several ways to give `quantity`, such as steps and epochs for the length of a run.
  Field& unit_of(std::string quantity);
  // Replaces the text that checkpoints store for it.
  Field& stored_as(std::function<std::string()> text);
  // What to call it while it is unset.
  Field& unset_as(std::string word);
  // The text may name a file: Python accepts a path object, and the server does not offer the option.
  Field& path_like();
  // Checkpoints store it, but no front end offers it.
  Field& internal();

  // "top_k" for --top-k, as Python and the server spell it.
  std::string keyword() const;
  // Parses, checks and stores one word, or any number for a list. Throws InputError, which names the flag.
  void set(const std::vector<std::string>& words) const;
  // Unsets an optional number.
  void reset() const;
  // The current value. A list's items have spaces between them.
  std::string text() const;

  std::string name;  // the flag, with its dashes
  Variable variable;
  FieldType type = FieldType::text;
  std::string value_name;  // as the help shows it, such as N or PATH
  std::string help, group;
  Range range;                       // of a number
  std::vector<std::string> choices;  // of a choice
  std::string bare;                  // if not empty, the choice that true means; false means the first
  ListStyle style = ListStyle::spaces;
  bool is_negated = false;  // true makes the variable false
  bool is_required = false, is_path = false, is_internal = false, is_for_trainer = false;
  Resume on_resume = Resume::may_change;
  std::function<bool()> applies;
  std::function<std::string()> stored_text;
  std::string situation, quantity, unset_word = "unset";

  // A front end fills these in before Fields::resolve().
  Origin origin = Origin::unset;
  std::string given_as;  // the name that the user wrote
};

}  // namespace lathe
