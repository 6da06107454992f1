#pragma once

#include <map>
#include <string>
#include <vector>

#include "cli/flags/flags.h"

namespace lathe::cli {

// The flags of Megatron-LM and Megatron-DeepSpeed, which the help leaves out. Each stands for one of Lathe's,
// only steers how Megatron would run, is refused by name, or is left for the caller to read.
class MegatronFlags {
 public:
  // Also turns the underscores in the `arguments`' flag names into hyphens.
  MegatronFlags(Flags& flags, std::vector<std::string>& arguments);
  MegatronFlags(const MegatronFlags&) = delete;
  MegatronFlags& operator=(const MegatronFlags&) = delete;

  // After parsing: refuses what Lathe cannot do, and sets Lathe's flags. Returns those that it passed over.
  std::vector<std::string> translate();

  // Given, and if it is a switch, not turned off.
  bool has(const std::string& name) const;
  const std::string& value(const std::string& name) const { return values_.at(name); }

 private:
  void refuse_unsupported() const;

  Flags& flags_;
  std::map<std::string, bool> switches_;
  std::map<std::string, std::string> values_;
  std::map<std::string, std::vector<std::string>> lists_;
};

}  // namespace lathe::cli
