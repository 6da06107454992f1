#pragma once

#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cli/flags/words.h"
#include "core/os/files.h"

namespace lathe::cli {

// A command's flags, from the command line and from --config. The variables must outlive parse().
// A variable's value when it is added is shown as the default, unless it is empty or zero.
class Flags {
 public:
  Flags(const std::string& command, const std::string& summary, const std::string& example);
  ~Flags();

  // Starts a section of the help. One without a title is left out of it.
  void group(const std::string& title);

  void add(const std::string& name, bool& value, const std::string& help);
  // Giving the flag makes the value false.
  void add_negated(const std::string& name, bool& value, const std::string& help);
  void add(const std::string& name, std::string& value, const std::string& help);
  void add(const std::string& name, std::optional<std::string>& value, const std::string& help);
  void add(const std::string& name, Path& value, const std::string& help);
  // May be given several times.
  void add(const std::string& name, std::vector<std::string>& values, const std::string& help);
  // Several words, separated by spaces or commas.
  void add_words(const std::string& name, std::vector<std::string>& values, const std::string& help);
  // Several words, separated by spaces. If the flag is repeated, the last one counts.
  void add_list(const std::string& name, const std::string& type, const std::string& help,
                std::function<void(const std::vector<std::string>&)> set);
  void add(const std::string& name, uint64_t& value, const std::string& help);
  void add(const std::string& name, int64_t& value, Range range, const std::string& help);
  void add(const std::string& name, double& value, Range range, const std::string& help);
  void add(const std::string& name, std::optional<int64_t>& value, Range range, const std::string& help);
  void add(const std::string& name, std::optional<double>& value, Range range, const std::string& help);

  // With `bare`, the flag may stand alone or be true, which means that choice, or be false, which means the
  // first.
  template <class Variable, class T = Variable>
  void choice(const std::string& name, Variable& value, const std::vector<std::pair<std::string, T>>& choices,
              const std::string& help, const std::string& bare = {}) {
    std::vector<std::string> words;
    words.reserve(choices.size());
    for (const auto& entry : choices) words.push_back(entry.first);
    add_choice(name, words, help, bare, [&value, choices](size_t index) { value = choices[index].second; });
  }

  // The flag added last must be given.
  void required();

  // False if help was asked for, and printed. Throws InputError.
  bool parse(std::vector<std::string> arguments);
  // On the command line or in --config.
  bool given(const std::string& name) const;
  bool typed(const std::string& name) const;
  // Those of a section of the help, as the user spelt them.
  std::vector<std::string> given_in(const std::string& group) const;
  // Refuses those of `names` that were typed, unless they `apply`. A config file may serve other uses too.
  void only_if(bool apply, std::initializer_list<const char*> names, const std::string& situation) const;

  // After parse(): gives `name` these words on behalf of `source`, which is another flag or a place in a
  // file. Where both were given, the later flag wins, then --config, then the file; the loser is reported.
  void forward(const std::string& source, const std::string& name, const std::vector<std::string>& words);
  // After parse(): changes a default. The flag still counts as not given.
  void fall_back(const std::string& name, const std::string& word);

 private:
  struct State;
  using Setter = std::function<void(const std::string&)>;

  void add_value(const std::string& name, const std::string& type, const std::string& fallback,
                 const std::string& help, Setter set);
  void add_choice(const std::string& name, const std::vector<std::string>& words, const std::string& help,
                  const std::string& bare, std::function<void(size_t)> set);

  std::unique_ptr<State> state_;
};

}  // namespace lathe::cli
