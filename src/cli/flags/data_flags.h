#pragma once

#include <string>
#include <vector>

#include "cli/flags/flags.h"

// Flags that name users' data, and say how it is laid out.
namespace lathe::cli {

inline void add_paths_flag(Flags& flags, const std::string& name, std::vector<Path>& paths,
                           const std::string& help) {
  flags.add_list(name, "PATH", help, [&paths](const std::vector<std::string>& words) {
    paths.assign(words.begin(), words.end());
  });
}

inline void add_prompt_style_flag(Flags& flags, std::string& style) {
  flags.add("--prompt-style", style,
            "Lay out prompts as alpaca, or by a template file (default: the saved style or template)");
}

}  // namespace lathe::cli
