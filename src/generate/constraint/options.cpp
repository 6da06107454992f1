#include "generate/constraint/options.h"

#include "chat/output/tool_use.h"
#include "core/ascii.h"
#include "core/json.h"
#include "generate/constraint/grammar/answer.h"

namespace lathe {
namespace {

// A file is read at once, so that checkpoints store the schema itself.
Field::Custom schema_variable(std::string& schema) {
  const auto set = [&schema](const std::vector<std::string>& words) {
    const std::string& word = words.back();
    schema =
        to_line(trimmed(word).starts_with('{') ? parse_json(word, "--json-schema") : read_json_object(word));
  };
  return {set, [&schema] { return schema; }};
}

}  // namespace

bool ConstraintOptions::needs_grammar() const { return has_format() || (tools && tools->needs_grammar()); }

void add_constraint_fields(Fields& f, ConstraintOptions& o) {
  Field& schema =
      f.add("--json-schema", o.json_schema, "Answer with JSON that satisfies this schema: a file, or JSON")
          .path_like()
          .resume(Resume::must_match);
  schema.variable = schema_variable(o.json_schema);
  schema.value_name = "SCHEMA";
  f.add("--json-object", o.json_object, "Answer with any JSON object").resume(Resume::must_match);
  f.add("--regex", o.regex, "Answer with text that matches this regular expression")
      .resume(Resume::must_match);
  f.add_words("--choices", o.choices, "Answer with one of these texts").resume(Resume::must_match);
  // Before a model is loaded. Tools need its template, and are checked later.
  f.add_check([&o] {
    if (o.has_format() && !o.tools) grammar::write_answer_grammar(o, {}, {});
  });
}

}  // namespace lathe
