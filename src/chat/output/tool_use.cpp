#include "chat/output/tool_use.h"

#include <algorithm>

#include "core/error.h"
#include "core/json.h"
#include "text/schema/document.h"
#include "text/schema/keywords.h"

namespace lathe {
namespace {

constexpr size_t kMaxTools = 512;

// Chat completions put a function's keys under "function", and responses do not.
const Json& function_in(const Json& entry) {
  const Json* nested = schema::keyword(entry, "function");
  return nested ? *nested : entry;
}

std::string name_in(const Json& entry, std::string_view where) {
  const Json* name = schema::keyword(function_in(entry), "name");
  if (!name || !name->is_string() || name->get_ref<const std::string&>().empty())
    fail_input("{} has no function with a name. Only functions are supported as tools.", where);
  return name->get<std::string>();
}

Tool read_tool(const Json& entry, size_t index) {
  Tool tool{name_in(entry, fmt::format("tools[{}]", index))};
  tool.is_strict = schema::keyword_or_empty(function_in(entry), "strict") == true;
  const Json* given = schema::keyword(function_in(entry), "parameters");
  const std::string origin = fmt::format("the parameters of the tool {}", tool.name);
  try {
    // By way of text, so that numbers which kept their digits become plain ones.
    const std::string text = given && !given->empty() ? to_line(*given) : R"({"properties":{}})";
    tool.parameters = std::make_shared<const schema::Document>(parse_json(text, origin), origin);
  } catch (const InputError&) {
    if (tool.is_strict) throw;
  }
  return tool;
}

ToolChoice choice_named(const Json& word) {
  if (word.is_null() || word == "auto") return ToolChoice::automatic;
  if (word == "none") return ToolChoice::none;
  if (word == "required") return ToolChoice::required;
  fail_input(R"(tool_choice is {}. Give "auto", "none", "required" or a function.)", to_line(word));
}

void keep_only(std::vector<Tool>& tools, const Json& entries) {
  std::vector<Tool> kept;
  for (const Json& entry : entries) {
    const std::string name = name_in(entry, "tool_choice");
    const auto found =
        std::find_if(tools.begin(), tools.end(), [&](const Tool& t) { return t.name == name; });
    if (found == tools.end()) fail_input("tool_choice names {}, which is not among the tools.", name);
    kept.push_back(*found);
  }
  if (kept.empty() || kept.size() > kMaxTools) fail_input("tool_choice must allow 1 to {} tools.", kMaxTools);
  tools = std::move(kept);
}

}  // namespace

std::shared_ptr<const ToolUse> ToolUse::read(const Json& tools, const Json& tool_choice, bool parallel) {
  if (tools.empty()) {
    if (tool_choice.is_object() || choice_named(tool_choice) == ToolChoice::required)
      fail_input("tool_choice asks for a call, but there are no tools. Give some.");
    return nullptr;
  }
  if (!tools.is_array() || tools.size() > kMaxTools)
    fail_input("tools must be a list of up to {}.", kMaxTools);
  ToolUse use{.parallel = parallel, .identity = to_line(Json::array({tools, tool_choice, parallel}))};
  for (const Json& entry : tools) use.tools.push_back(read_tool(entry, use.tools.size()));
  if (!tool_choice.is_object()) {
    use.choice = choice_named(tool_choice);
  } else if (schema::keyword_or_empty(tool_choice, "type") == "allowed_tools") {
    const Json* nested = schema::keyword(tool_choice, "allowed_tools");
    const Json& allowed = nested ? *nested : tool_choice;
    const Json* mode = schema::keyword(allowed, "mode");
    use.choice = choice_named(mode ? *mode : Json());
    keep_only(use.tools, schema::keyword_or_empty(allowed, "tools"));
  } else {
    use.choice = ToolChoice::required;
    use.parallel = false;
    keep_only(use.tools, Json::array({tool_choice}));
  }
  return std::make_shared<const ToolUse>(std::move(use));
}

bool ToolUse::needs_grammar() const {
  const bool is_strict =
      std::any_of(tools.begin(), tools.end(), [](const Tool& tool) { return tool.is_strict; });
  return choice == ToolChoice::required || (choice == ToolChoice::automatic && (is_strict || !parallel));
}

}  // namespace lathe
