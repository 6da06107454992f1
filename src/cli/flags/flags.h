#pragma once

#include <initializer_list>
#include <memory>
#include <string>
#include <vector>

#include "core/options/fields.h"
#include "core/os/files.h"

namespace lathe::cli {

// A command's table of options, read from the command line and from --config. The help shows a variable's
// value before parsing as its default, unless it is empty or zero.
class Flags : public Fields {
 public:
  Flags(const std::string& command, const std::string& summary, const std::string& example);
  ~Flags();

  // Such as "corpus build".
  const std::string& command() const { return command_; }

  // False if help was asked for, and printed. Throws InputError.
  bool parse(std::vector<std::string> arguments);
  // After parse(), forward() and fall_back(): tells each field how it was given, and calls resolve().
  void finish();

  // On the command line or in --config.
  bool given(const std::string& name) const;
  bool typed(const std::string& name) const;
  // Refuses those of `names` that were typed, unless they `apply`. A config file may serve other uses too.
  void only_if(bool apply, std::initializer_list<const char*> names, const std::string& situation) const;

  // After parse(): gives `name` these words on behalf of `source`, which is another flag or a place in a
  // file. Where both were given, the later flag wins, then --config, then the file; the loser is reported.
  void forward(const std::string& source, const std::string& name, const std::vector<std::string>& words);
  // After parse(): changes a default. The flag still counts as not given.
  void fall_back(const std::string& name, const std::string& word);

 private:
  struct State;
  std::string command_;
  std::unique_ptr<State> state_;
};

}  // namespace lathe::cli
