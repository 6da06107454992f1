#include "chat/tools.h"

#include <algorithm>

#include "chat/marks.h"
#include "core/ascii.h"
#include "core/error.h"
#include "core/json.h"
#include "core/json_numbers.h"
#include "formats/fields.h"

namespace lathe {
namespace {

// Some writers put JSON inside a string.
Json unwrapped(const Json& value, const char* name) {
  if (!value.is_string()) return value;
  const auto& text = value.get_ref<const std::string&>();
  return trimmed(text).empty() ? Json() : parse_json_keeping_digits(text, name);
}

const Json& member(const Json& object, std::string_view key) {
  static const Json kNothing;
  const auto found = object.is_object() ? object.find(key) : object.end();
  return found == object.end() ? kNothing : *found;
}

bool allows_null(const Json& schema) {
  const auto any = [](const Json& list, const auto& test) {
    return list.is_array() && std::any_of(list.begin(), list.end(), test);
  };
  const auto names_null = [](const Json& type) { return type == "null"; };
  const Json& type = member(schema, "type");
  return names_null(type) || any(type, names_null) || member(schema, "nullable") == true ||
         any(member(schema, "anyOf"), allows_null) || any(member(schema, "oneOf"), allows_null);
}

// Arrow gives all the objects of a column the same keys, and fills in null. In a schema, a null means
// something only as the default of a value that may be null.
Json unpadded_schema(const Json& value) {
  if (!value.is_structured()) return value;
  Json kept = value.is_object() ? Json::object() : Json::array();
  for (const auto& [key, item] : value.items()) {
    if (value.is_array()) {
      kept.push_back(unpadded_schema(item));
    } else if (!item.is_null() || (key == "default" && allows_null(value))) {
      kept[key] = unpadded_schema(item);
    }
  }
  return kept;
}

// The same for arguments: a null stays where `schema` allows one.
Json unpadded_arguments(const Json& value, const Json& schema) {
  if (!value.is_structured()) return value;
  Json kept = value.is_object() ? Json::object() : Json::array();
  for (const auto& [key, item] : value.items()) {
    const Json& own = value.is_array() ? member(schema, "items") : member(member(schema, "properties"), key);
    if (value.is_array()) {
      kept.push_back(unpadded_arguments(item, own));
    } else if (!item.is_null() || allows_null(own)) {
      kept[key] = unpadded_arguments(item, own);
    }
  }
  return kept;
}

const Json& parameters_of(const Json& tools, const std::string& name) {
  for (const Json& tool : tools) {
    const Json& function = member(tool, "function");
    if (member(function, "name") == name) return member(function, "parameters");
  }
  return member(tools, "");
}

Json standard_tool(Json tool) {
  if (!tool.is_object() || tool.contains("function") || !tool.contains("name")) return tool;
  if (tool.value("type", Json("function")) != "function") return tool;
  tool.erase("type");
  return {{"type", "function"}, {"function", std::move(tool)}};
}

// `may_be_padded` is false for JSON that was stored as text.
Json standard_call(const Json& written, const Json& tools, bool may_be_padded,
                   std::vector<std::string>& losses) {
  const Json* nested = find_any(written, {"function"});
  const Json& function = nested ? *nested : written;
  const std::string name = text_of(require_field(function, "name"), "name");
  const Json* given = find_any(function, {"arguments", "parameters", "args", "kwargs", "input"});
  for (const Json* part : {&written, &function}) {
    refuse_partial_marks(*part);
    for (const auto& [key, value] : part->items()) {
      const bool is_known = is_one_of(plain_name(key), {"id", "callid", "type", "name", "index", "status"});
      if (!is_known && &value != nested && &value != given && !is_blank(value) && !weight_by_mark(key, value))
        losses.push_back(
            fmt::format("the key \"{}\" of a tool call is not used. Only its name and arguments are.", key));
    }
  }
  Json arguments = given ? unwrapped(*given, "arguments") : Json();
  if (arguments.is_null()) arguments = Json::object();
  if (!arguments.is_object())
    fail_input("a tool call's arguments are of type {}. Make them a JSON object.", arguments.type_name());
  if (may_be_padded && given && given->is_object()) {
    const Json& schema = parameters_of(tools, name);
    arguments = unpadded_arguments(arguments, schema);
    if (schema.is_null() && arguments != *given) {
      losses.emplace_back(
          "null arguments of tool calls are left out as padding. If they are meant, describe the tool under "
          "\"tools\", or store the arguments as a JSON string.");
    }
  }
  Json call = Json::object();
  if (const Json* id = find_any(written, {"id", "call_id"})) call["id"] = *id;
  call["type"] = "function";
  call["function"] = {{"name", name}, {"arguments", std::move(arguments)}};
  return call;
}

}  // namespace

Json without_nulls(const Json& value) { return unpadded_arguments(value, Json()); }

Json standard_tools(const Json& written) {
  const Json list = unwrapped(written, "tools");
  if (list.empty()) return nullptr;
  if (!list.is_array()) fail_input("\"tools\" is of type {}. Make it a list.", list.type_name());
  Json tools = Json::array();
  for (const Json& tool : list) tools.push_back(standard_tool(unpadded_schema(unwrapped(tool, "tools"))));
  return tools;
}

Json standard_calls(const Json& written, const Json& tools, std::vector<std::string>& losses) {
  const Json list = unwrapped(written, "tool_calls");
  Json calls = Json::array();
  for (const Json& call : list.is_object() ? Json::array({list}) : list)
    calls.push_back(standard_call(call, tools, !written.is_string(), losses));
  return calls;
}

}  // namespace lathe
