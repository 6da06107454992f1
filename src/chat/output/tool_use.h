#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "core/json_fwd.h"

namespace lathe {
namespace schema {
class Document;
}

enum class ToolChoice : uint8_t { automatic, none, required };

struct Tool {
  std::string name;
  bool is_strict = false;
  // Null if the schema is malformed, which only a tool that is not strict may be.
  std::shared_ptr<const schema::Document> parameters;
};

// The tools of a request, and what it asks of their use.
struct ToolUse {
  // Takes the spellings of both of OpenAI's APIs. Null if there are no tools. Throws InputError.
  static std::shared_ptr<const ToolUse> read(const Json& tools, const Json& tool_choice, bool parallel);

  // Whether the model's own habits are not enough.
  bool needs_grammar() const;

  std::vector<Tool> tools;  // those that may be called
  ToolChoice choice = ToolChoice::automatic;
  bool parallel = true;
  std::string identity;  // equal only for equal requests
};

}  // namespace lathe
