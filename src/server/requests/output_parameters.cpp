#include "server/requests/output_parameters.h"

#include <algorithm>

#include "chat/output/tool_use.h"
#include "chat/tools.h"

namespace lathe::server {
namespace {

constexpr size_t kMaxListedChoices = 10000;

// Null if the parameter is absent.
const Json* find_only_constraint(Parameters& p, const std::string& name, const ConstraintOptions& c) {
  const Json* given = p.find(name);
  if (given && (!c.json_schema.empty() || c.json_object || c.regex || !c.choices.empty()))
    p.refuse(name,
             "the request has another constraint. Give one schema, regular expression or list of choices.");
  return given;
}

void read_schema(Parameters& p, const std::string& name, ConstraintOptions& c) {
  const Json* schema = find_only_constraint(p, name, c);
  if (schema == nullptr) return;
  if (!schema->is_object() && !schema->is_boolean() && (!schema->is_string() || *schema == ""))
    p.refuse(name, "expected a JSON schema.");
  c.json_schema = schema->is_string() ? schema->get<std::string>() : to_line(*schema);
}

void read_regex(Parameters& p, const std::string& name, ConstraintOptions& c) {
  if (find_only_constraint(p, name, c)) c.regex = p.text(name);
}

void read_choices(Parameters& p, const std::string& name, ConstraintOptions& c) {
  const Json* list = find_only_constraint(p, name, c);
  if (list == nullptr) return;
  const auto is_text = [](const Json& item) { return item.is_string(); };
  if (!list->is_array() || list->empty() || list->size() > kMaxListedChoices ||
      !std::all_of(list->begin(), list->end(), is_text))
    p.refuse(name, fmt::format("expected a list of 1 to {} strings.", kMaxListedChoices));
  c.choices = list->get<std::vector<std::string>>();
}

}  // namespace

void read_format(Parameters format, ConstraintOptions& c) {
  format.require("type");
  const std::string type = *format.text("type");
  if (type == "text") return;
  if (type != "json_object" && type != "json_schema")
    format.refuse("type", "expected text, json_object or json_schema.", "unsupported_value");
  find_only_constraint(format, "type", c);
  // Chat nests the schema, and /v1/responses does not. llama.cpp's clients put one beside json_object.
  Parameters holder = format.object("json_schema").value_or(format);
  if (type == "json_schema") holder.require("schema");
  read_schema(holder, "schema", c);
  c.json_object = c.json_schema.empty();
}

void read_structured_outputs(Parameters& p, ConstraintOptions& c) {
  read_schema(p, "guided_json", c);
  read_regex(p, "guided_regex", c);
  read_choices(p, "guided_choice", c);
  std::optional<Parameters> inner = p.object("structured_outputs");
  if (!inner) return;
  read_schema(*inner, "json", c);
  read_regex(*inner, "regex", c);
  read_choices(*inner, "choice", c);
  if (inner->flag("json_object") && find_only_constraint(*inner, "json_object", c)) c.json_object = true;
  inner->refuse_the_rest();
}

void read_tool_choice(Parameters& p, Json& tools, ConstraintOptions& c) {
  const Json* given = p.find("tool_choice");
  const Json choice = given ? *given : Json("auto");
  const bool parallel = p.flag("parallel_tool_calls", true);
  if (choice == "none") {
    tools = nullptr;
    return;
  }
  if (tools.empty() && choice != "auto") p.refuse("tool_choice", "there are no tools to choose from.");
  c.tools = p.blaming(choice == "auto" ? "tools" : "tool_choice", [&] {
    return ToolUse::read(tools.is_string() ? standard_tools(tools) : tools, choice, parallel);
  });
}

}  // namespace lathe::server
