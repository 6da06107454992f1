// Answers one JSON request a line, for the tests of constraints and of the output parser. A refusal is
// answered with {"error": message}.
//   "tokenizer": PATH or "bytes", and "template": SOURCE if there is one
//   "tools", "tool_choice", "parallel", "schema", "regex" and "choices", as a request has them; "prompt":
//   TEXT "parse": TEXT gives what the parser makes of it, in pieces of "chunk" bytes "sample": N gives the
//   texts of N random samples that ended, and "allows": TEXT whether one could be that "validate": TEXTS
//   gives whether each satisfies "schema"

#include <bit>
#include <iostream>
#include <map>
#include <random>

#include "chat/output/parser.h"
#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "generate/constraint/compiled_grammar.h"
#include "generate/constraint/constraint.h"
#include "text/schema/validator.h"
#include "text/utf8.h"

namespace lathe {
namespace {

const Model& model_for(const Json& request) {
  static std::map<std::string, std::shared_ptr<const Tokenizer>> tokenizers;
  static std::map<std::string, Model> models;
  const std::string path = request.value("tokenizer", "bytes"), source = request.value("template", "");
  auto& tokenizer = tokenizers[path];
  if (!tokenizer) tokenizer = path == "bytes" ? Tokenizer::bytes() : Tokenizer::load(path);
  if (const auto found = models.find(path + source); found != models.end()) return found->second;
  // The vocabulary is padded, as real ones are.
  Model model = Model::from_config({{"model_type", "llama"},
                                    {"vocab_size", tokenizer->size() + 40},
                                    {"hidden_size", 32},
                                    {"intermediate_size", 32},
                                    {"num_hidden_layers", 1},
                                    {"num_attention_heads", 1}},
                                   "probe");
  model.text.tokenizer = tokenizer;
  model.stop_tokens = {tokenizer->eos().value()};
  if (!source.empty())
    model.text.chat.emplace(source, Json{{"bos_token", "<s>"}, {"eos_token", "</s>"}}, "template");
  return models.emplace(path + source, std::move(model)).first->second;
}

Json parsed(const Json& request, const Model& model, const ConstraintOptions& options) {
  OutputParser parser(OutputFormat::of(model.text), options.tools, request.value("prompt", ""));
  const std::string text = request["parse"];
  const size_t chunk = request.value("chunk", text.size());
  ParsedOutput all;
  for (size_t at = 0; at < text.size(); at += chunk)
    all += parser.push(std::string_view(text).substr(at, chunk));
  all += parser.finish();
  Json calls = Json::array();
  for (const ToolCall& call : all.calls)
    calls.push_back({{"name", call.name}, {"arguments", call.arguments}});
  return {{"reasoning", all.reasoning}, {"content", all.content}, {"calls", calls}};
}

// Draws evenly among the allowed tokens, but often among those that tend to end a value, so that most samples
// end.
class RandomWriter {
 public:
  explicit RandomWriter(const Model& model) : model_(model), tokenizer_(*model.text.tokenizer) {
    for (const char c : std::string_view("\",]}:)")) {
      for (const TokenId id : tokenizer_.encode({&c, 1}, false).ids) ends_.push_back(id);
    }
  }

  std::optional<std::string> write(Constraint constraint, const std::vector<TokenId>& marker) {
    grammar::TokenSet mask((model_.architecture.vocabulary() + 31) / 32);
    std::string text;
    std::vector<TokenId> planned;
    for (int step = 0; step < 600; ++step) {
      constraint.fill_mask(mask);
      if (planned.empty() && random_() % 8 == 0) planned.assign(marker.rbegin(), marker.rend());
      if (!planned.empty() && !grammar::has_token(mask, planned.back())) planned.clear();
      const TokenId token = planned.empty() ? draw(mask) : planned.back();
      if (!planned.empty()) planned.pop_back();
      if (!constraint.accept(token))
        fail("the mask allows token {} after {}, but the matcher does not", token, text);
      if (token == model_.stop_tokens[0]) return text;
      text += tokenizer_.token_bytes(token, step == 0);
    }
    return std::nullopt;
  }

 private:
  TokenId draw(const grammar::TokenSet& mask) {
    std::vector<TokenId> allowed;
    if (random_() % 3 == 0) {
      if (grammar::has_token(mask, model_.stop_tokens[0])) return model_.stop_tokens[0];
      std::erase_if(allowed = ends_, [&](TokenId id) { return !grammar::has_token(mask, id); });
      if (!allowed.empty()) return allowed[random_() % allowed.size()];
    }
    std::vector<size_t> words;
    for (size_t w = 0; w < mask.size(); ++w) {
      if (mask[w] != 0) words.push_back(w);
    }
    const size_t w = words[random_() % words.size()];
    for (uint32_t bits = mask[w]; bits != 0; bits &= bits - 1)
      allowed.push_back(static_cast<TokenId>(32 * w + std::countr_zero(bits)));
    return allowed[random_() % allowed.size()];
  }

  const Model& model_;
  const Tokenizer& tokenizer_;
  std::vector<TokenId> ends_;
  std::mt19937 random_{
      std::seed_seq::result_type{1}};  // NOLINT(cert-msc32-c,cert-msc51-cpp): tests are seeded
};

Json answer_constraint(const Json& request, const Model& model, const Sampling& sampling) {
  const Tokenizer& tokenizer = *model.text.tokenizer;
  const Stopwatch compiling;
  Constraint constraint(sampling, model, tokenizer.encode(request.value("prompt", ""), false).ids, true);
  constraint.wait();
  Json answer = {{"compile_seconds", compiling.seconds()}, {"texts", Json::array()}};
  RandomWriter writer(model);
  const std::vector<TokenId> marker = tokenizer.encode(request.value("marker", ""), false).ids;
  for (int i = 0; i < request.value("sample", 0); ++i) {
    const auto text = writer.write(constraint, marker);
    if (text && request.value("utf8", true) && find_invalid_utf8(*text))
      fail("a sample is not valid UTF-8: {}", *text);
    if (text) answer["texts"].push_back(repair_utf8(*text));
  }
  if (!request.contains("allows")) return answer;
  std::vector<TokenId> ids = tokenizer.encode(request["allows"].get<std::string>(), false).ids;
  ids.push_back(model.stop_tokens[0]);
  grammar::TokenSet mask((model.architecture.vocabulary() + 31) / 32);
  const Stopwatch matching;
  answer["allows"] = std::all_of(ids.begin(), ids.end(), [&](TokenId id) {
    return constraint.fill_mask(mask) && grammar::has_token(mask, id) && constraint.accept(id);
  });
  answer["seconds_per_token"] = matching.seconds() / static_cast<double>(ids.size());
  return answer;
}

Json answer(const Json& request) {
  if (request.contains("validate")) {
    const SchemaValidator validator(request["schema"], "schema");
    Json verdicts = Json::array();
    for (const Json& text : request["validate"])
      verdicts.push_back(validator.accepts(text.get<std::string>()));
    return {{"verdicts", verdicts}};
  }
  const Model& model = model_for(request);
  Sampling sampling;
  ConstraintOptions& options = sampling.constraint;
  if (request.contains("schema")) options.json_schema = to_line(request["schema"]);
  if (request.contains("regex")) options.regex = request["regex"].get<std::string>();
  if (request.contains("choices")) options.choices = request["choices"].get<std::vector<std::string>>();
  options.tools = ToolUse::read(request.value("tools", Json()), request.value("tool_choice", Json()),
                                request.value("parallel", true));
  return request.contains("parse") ? parsed(request, model, options)
                                   : answer_constraint(request, model, sampling);
}

}  // namespace
}  // namespace lathe

int main() try {
  for (std::string line; std::getline(std::cin, line);) {
    try {
      std::cout << lathe::to_line(lathe::answer(lathe::parse_json(line, "request"))) << std::endl;
    } catch (const lathe::InputError& error) {
      std::cout << lathe::to_line({{"error", error.what()}}) << std::endl;
    }
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
