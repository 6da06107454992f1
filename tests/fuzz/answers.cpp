// What a model writes, and the schemas and regular expressions that a request brings.

#include "chat/output/tool_use.h"
#include "core/error.h"
#include "core/json.h"
#include "generate/constraint/grammar/answer.h"
#include "support/calling_formats.h"
#include "target.h"
#include "text/schema/validator.h"

namespace lathe::fuzz {
namespace {

// An answer and its prompt.
void run_answers(const Parts& parts) {
  for (const CallingFormat& calling : calling_formats()) {
    const ParsedOutput whole = parse_in_chunks(calling, parts[1], parts[0], parts[0].size() + 1);
    require(whole == parse_in_chunks(calling, parts[1], parts[0], 1 + parts[2].size()),
            "chunks do not matter");
    for (const ToolCall& call : whole.calls)
      require(parse_json_or_null(call.arguments).is_object(), "arguments are a JSON object");
  }
}

std::vector<Parts> answer_seeds() {
  std::vector<Parts> seeds;
  for (const CallingFormat& calling : calling_formats()) {
    seeds.push_back({calling.call});
    seeds.push_back({"<think>\na\n</think>\n\nSo:\n" + calling.call + "\n" + calling.call, "", "xx"});
    seeds.push_back({"a</think>" + calling.call, "<think>"});
  }
  return seeds;
}

// A schema and a value for it, or else a regular expression.
void run_schemas(const Parts& parts) {
  if (!parts[0].starts_with('{')) {
    grammar::write_answer_grammar({.regex = parts[0]}, {}, {});
    return;
  }
  const Json schema = parse_json(parts[0], "schema");
  SchemaValidator(schema, "schema").accepts(parts[1]);
  const Json tools = Json::array({{{"name", "f"}, {"parameters", schema}}});
  const ConstraintOptions calls{.tools = ToolUse::read(tools, "required", true)};
  grammar::write_answer_grammar(calls, *calling_formats()[parts[2].size() % calling_formats().size()].format,
                                {});
  grammar::write_answer_grammar({.json_schema = parts[0]}, {}, {});
}

std::vector<Parts> schema_seeds() {
  return {
      {R"(^(?:a|[^\d\sé-ü]+?){2,3}\.\u00e9(?<n>\w*|\x41)?$|.{1,})"},
      {R"({"type":"object","properties":{"a":{"type":["string","null"],"pattern":"^a[b-c]*","maxLength":9},
            "b":{"$ref":"#/$defs/a~1b"},"c":{"enum":[1,{"k":["x"]}]}},"required":["a"],
            "$defs":{"a/b":{"prefixItems":[{"format":"date","type":"string"}],"items":{"$ref":"#"},"minItems":1}}})",
       R"({"a":"ab","b":["x",{"a":null}],"c":1.0})", "xx"},
      {R"({"oneOf":[{"type":"integer","multipleOf":3,"minimum":0},{"type":"object","patternProperties":{"^k":
            {"type":"number","exclusiveMaximum":2.5}},"maxProperties":2},{"allOf":[{"const":true}]}]})",
       R"({"k":2})", "xxx"},
      {R"({"propertyNames":{"maxLength":2},"additionalProperties":{"contains":{"not":{}},"uniqueItems":true}})",
       R"({"k":[1,1.0]})"}};
}

}  // namespace

const Target kAnswers{"answers", run_answers, answer_seeds};
const Target kSchemas{"schemas", run_schemas, schema_seeds};

}  // namespace lathe::fuzz
