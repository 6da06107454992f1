#include "chat/template.h"
#include "core/error.h"
#include "core/json.h"
#include "fuzz/target.h"
#include "support/sentencepiece.h"
#include "text/tokenizer/tokenizer.h"
#include "text/utf8.h"

namespace lathe::fuzz {
namespace {

constexpr const char* kText = "<s> ab  abc's 12,É\u0301ﬁ 世界\r\n</s>x ";

void require_inside(const std::vector<TextSpan>& spans, std::string_view text) {
  for (const TextSpan& span : spans)
    require(span.begin <= span.end && span.end <= text.size(), "a span lies inside its text");
}

// A tokenizer.json or a tokenizer.model, a text, and a tokenizer_config.json.
void run_tokenizers(const Parts& parts) {
  if (!parts[2].empty()) scratch_file("tokenizer_config.json", parts[2]);
  const auto tokenizer = Tokenizer::load(
      scratch_file(parts[0].starts_with('{') ? "tokenizer.json" : "tokenizer.model", parts[0]));
  const Encoding encoding = tokenizer->encode(parts[1], true);
  require(encoding.spans.size() == encoding.ids.size(), "each id has a span");
  require_inside(encoding.spans, parts[1]);
  for (const TokenId id : encoding.ids) require(id >= 0 && id < tokenizer->size(), "each id has a token");
  require(!find_invalid_utf8(tokenizer->decode(encoding.ids)), "decoded text is UTF-8");
  tokenizer->decode(std::vector<TokenId>{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, -1, INT32_MAX});
}

std::string sentencepiece_model(char model_type) {
  constexpr char kNormal = 1, kUnknown = 2, kControl = 3, kUserDefined = 4;
  std::string model;
  const auto add = [&](const char* piece, char type) {
    model += proto_field(1, proto_field(1, piece) + '\x18' + type);
  };
  add("<unk>", kUnknown);
  add("<s>", kControl);
  add("</s>", kControl);
  add("12", kUserDefined);
  for (const char* piece : {"▁", "a", "b", "c", "ab", "▁ab", "世"}) add(piece, kNormal);
  return model + proto_field(2, {'\x18', model_type}) +
         proto_field(3, {'\x20', static_cast<char>(model_type - 1)});
}

std::vector<Parts> tokenizer_seeds() {
  const std::string model = R"({"added_tokens":[{"id":1,"content":"<s>","special":true,"lstrip":true},
    {"id":20,"content":"x","single_word":true,"rstrip":true,"normalized":true}],
    "model":{"type":"BPE","unk_token":"<unk>","byte_fallback":true,"fuse_unk":true,"ignore_merges":false,
    "vocab":{"<unk>":0,"<s>":1,"a":2,"b":3,"ab":4,"▁":5,"▁ab":6,"Ġ":7,"Ġab":8,"<0x0A>":9},
    "merges":["a b",["▁","ab"],"Ġ ab"]},)";
  const std::vector<std::string> stages{
      R"("pre_tokenizer":{"type":"Sequence","pretokenizers":[{"type":"Digits","individual_digits":true},
      {"type":"Split","pattern":{"Regex":" ?\\p{L}+|\\s*"},"behavior":"MergedWithNext","invert":false},
      {"type":"ByteLevel","add_prefix_space":true,"use_regex":true}]},"decoder":{"type":"ByteLevel"}})",
      R"("normalizer":{"type":"Sequence","normalizers":[{"type":"NFKC"},{"type":"Lowercase"},{"type":"Strip"},
      {"type":"Prepend","prepend":"▁"},{"type":"Replace","pattern":{"String":" "},"content":"▁"}]},
      "decoder":{"type":"Sequence","decoders":[{"type":"Replace","pattern":{"String":"▁"},"content":" "},
      {"type":"ByteFallback"},{"type":"Fuse"},{"type":"Strip","content":" ","start":1,"stop":0}]}})",
      R"("normalizer":{"type":"NFD"},"pre_tokenizer":{"type":"Sequence","pretokenizers":[
      {"type":"Punctuation","behavior":"Contiguous"},{"type":"Whitespace"},
      {"type":"Metaspace","replacement":"▁","prepend_scheme":"first","split":true}]},
      "decoder":{"type":"Metaspace","replacement":"▁"},"post_processor":{"type":"TemplateProcessing",
      "single":[{"SpecialToken":{"id":"<s>"}},{"Sequence":{}}],"special_tokens":{"<s>":{"ids":[1]}}}})"};
  const auto config = [](const std::string& kind) {
    return R"({"tokenizer_class":")" + kind + R"(","bos_token":"<s>","eos_token":{"content":"</s>"},
      "legacy":false,"add_prefix_space":true,"add_bos_token":true,"add_eos_token":true,
      "split_special_tokens":false,"fix_mistral_regex":true,"additional_special_tokens":["c"],
      "added_tokens_decoder":{"3":{"content":"<t>","special":true}},
      "chat_template":[{"name":"default","template":"a"}]})";
  };
  std::vector<Parts> seeds;
  for (const std::string& file :
       {model + stages[0], model + stages[1], model + stages[2], sentencepiece_model(1),
        sentencepiece_model(2),
        sentencepiece_model(1) + proto_field(3, proto_field(2, character_map_of_c_to_b()))}) {
    seeds.push_back({file, kText});
    seeds.push_back({file, kText, config("LlamaTokenizer")});
  }
  for (const char* kind : {"GPT2Tokenizer", "Qwen2Tokenizer", "PreTrainedTokenizerFast"})
    seeds.push_back({model + stages[0], kText, config(kind)});
  return seeds;
}

// A template, messages and tools.
void run_templates(const Parts& parts) {
  const ChatTemplate chat(parts[0], {{"bos_token", "<s>"}, {"eos_token", "</s>"}}, "template");
  const Json messages = parse_json(parts[1], "messages");
  const Json tools = parts[2].empty() ? Json() : parse_json(parts[2], "tools");
  chat.render(messages, tools, true);
  const RenderedChat rendered = chat.render_for_training(messages, tools);
  require_inside(rendered.answers, rendered.text);
}

std::vector<Parts> template_seeds() {
  constexpr const char* kShortChat =
      R"([{"role":"user","content":"é a"},{"role":"assistant","content":"b"}])";
  std::vector<Parts> seeds;
  for (const char* name : {"brackets", "headers", "lines", "thoughts"}) {
    seeds.push_back({read_file(fmt::format("{}/chat/templates/{}.jinja", LATHE_TESTS_FOLDER, name)),
                     R"([{"role":"system","content":"s"},{"role":"user","content":"é a"},
      {"role":"assistant","reasoning":"r","tool_calls":[{"id":"123456789","function":{"name":"f",
      "arguments":"{\"x\":1.5}"}}]},{"role":"tool","content":"t"},{"role":"assistant","content":"b"}])",
                     R"([{"type":"function","function":{"name":"f","parameters":{"x":[1,null]}}}])"});
  }
  for (
      const char* source : {
          "{% for m in messages if m.role %}{{ loop.index0 }}{{ loop.cycle(1, 2) }}{{ loop.previtem }}"
          "{{ m['content'] }}{% if loop.last %}{% break %}{% endif %}{% else %}a{% endfor %}",
          "{% macro f(a, b=2) %}{{ f(a - 1) if a > 0 else b }}{% endmacro %}{{ f(3) }}{# c #}",
          "{% set n = namespace(a=[1]) %}{% for i in range(1, 9, 2) %}{% set n.a = n.a + [i] %}{% endfor %}"
          "{{ n.a[::-2] }}{{ n }}",
          "{%- set a, b = 1, 2.5e3 -%}{{ a ** 62 // -3 % 7 * b / 2 }}{{ 9223372036854775807 - a ~ 'x' * 3 }}",
          "{% set s %}a\n b{% endset %}{% filter upper %}{{ s|indent(2, true)|title }}{% endfilter %}"
          "{% raw %}{{{% endraw %}{% generation %}a{% endgeneration %}",
          "{{ messages|tojson(indent=2, sort_keys=true, ensure_ascii=true, separators=(',', ':')) }}",
          "{{ messages|selectattr('role', 'eq', 'user')|map(attribute='content')|unique|sort|join(',') }}",
          "{{ {'a': 1, 2: none}|dictsort|reverse|list|first }}{{ dict(a=1).items()|last }}{{ [1, 2]|sum|abs "
          "}}",
          "{{ '%s %5d %.2f'|format('a', 1, 2.5) }}{{ '{} {a}'.format(1, a=2) }}{{ '%s' % 'é' }}",
          "{{ 'a,é b'.split(',', 1)[-1].rsplit()[0].strip('a').replace('', 'x', 2).rfind('x') }}",
          "{{ '12'|int(3)|float|round(1) }}{{ [3, 1]|min }}{{ 'é\\u00e9\\x41<'[1:]|escape|trim|length }}",
          "{{ 6 is divisibleby 3 and x is not defined or 1 in [1] }}{{ x|default(1, true) }}{{ 1 < 2 <= 3 }}",
          "{{ strftime_now('%d %b %Y') }}{{ 'a\nb'.splitlines()|reject('none')|list }}{{ "
          "raise_exception('a') }}",
      })
    seeds.push_back({source, kShortChat});
  return seeds;
}

}  // namespace

const Target kTokenizers{"tokenizers", run_tokenizers, tokenizer_seeds};
const Target kTemplates{"templates", run_templates, template_seeds};

}  // namespace lathe::fuzz
