// Answers one JSON request a line, for the parity tests. A refusal is answered with {"error": message}.
//   {"tokenizer": PATH or "bytes"} and any of "text" (with the switches "add_special", "ids" and "spans"),
//   "decode": IDS, "save": FOLDER
//   {"folder": PATH} or {"template": SOURCE, "variables": {...}}, with "messages", "tools", and
//   "add_generation_prompt" or "training". With "row" in place of "messages", and "tokenizer", it gives the
//   row's examples.

#include <iostream>
#include <map>

#include "chat/template.h"
#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "data/examples/layout.h"
#include "text/tokenizer/tokenizer.h"

namespace lathe {
namespace {

Json to_json(const std::vector<TextSpan>& spans) {
  Json pairs = Json::array();
  for (const TextSpan& span : spans) pairs.push_back({span.begin, span.end});
  return pairs;
}

Json to_json(std::optional<TokenId> id) { return id ? Json(*id) : Json(); }

const std::shared_ptr<const Tokenizer>& tokenizer_at(const std::string& path) {
  static std::map<std::string, std::shared_ptr<const Tokenizer>> loaded;
  auto& tokenizer = loaded[path];
  if (!tokenizer) tokenizer = path == "bytes" ? Tokenizer::bytes() : Tokenizer::load(path);
  return tokenizer;
}

Json answer_tokenizer(const Json& request) {
  const Stopwatch loading;
  const auto& tokenizer = tokenizer_at(request["tokenizer"]);
  Json answer = {{"load_seconds", loading.seconds()},
                 {"size", tokenizer->size()},
                 {"bos", to_json(tokenizer->bos())},
                 {"eos", to_json(tokenizer->eos())}};
  if (request.contains("text")) {
    const std::string text = request["text"];
    const Stopwatch clock;
    const Encoding encoding = tokenizer->encode(text, request.value("add_special", true));
    answer["encode_seconds"] = clock.seconds();
    if (request.value("ids", true)) answer["ids"] = encoding.ids;
    if (request.value("spans", true)) answer["spans"] = to_json(encoding.spans);
  }
  if (request.contains("decode"))
    answer["text"] = tokenizer->decode(request["decode"].get<std::vector<TokenId>>());
  if (request.contains("save")) tokenizer->save(request["save"].get<std::string>());
  return answer;
}

Json answer_row(const Json& row, const TextFormat& format) {
  const LaidOutRow laid_out = lay_out_row(read_row(row, find_example_shape(row, {})), format);
  Json examples = Json::array();
  for (const Example& example : laid_out.examples)
    examples.push_back({{"ids", example.ids}, {"trained", example.trained}});
  return {{"examples", examples}, {"losses", laid_out.losses}};
}

Json answer_chat(const Json& request) {
  const std::optional<ChatTemplate> chat =
      request.contains("folder")
          ? ChatTemplate::load(request["folder"].get<std::string>())
          : ChatTemplate(request.at("template"), request.value("variables", Json::object()), "template");
  if (!chat) fail_input("the folder has no chat template");
  if (request.contains("row")) return answer_row(request["row"], {tokenizer_at(request["tokenizer"]), chat});
  const Json& messages = request.at("messages");
  const Json tools = request.value("tools", Json());
  if (!request.value("training", false))
    return {{"text", chat->render(messages, tools, request.value("add_generation_prompt", false))}};
  std::vector<size_t> trained;
  for (size_t i = 0; i < messages.size(); ++i) {
    if (messages[i]["role"] == "assistant") trained.push_back(i);
  }
  Json texts = Json::array();
  chat->render_for_training(messages, tools, trained, [&](const RenderedChat& rendered) {
    texts.push_back({{"text", rendered.text}, {"answers", to_json(rendered.answers)}});
    return true;
  });
  return {{"texts", texts}};
}

Json answer(const std::string& line) {
  try {
    const Json request = parse_json(line, "request");
    return request.contains("tokenizer") && !request.contains("row") ? answer_tokenizer(request)
                                                                     : answer_chat(request);
  } catch (const InputError& error) {
    return {{"error", error.what()}};
  }
}

}  // namespace
}  // namespace lathe

int main() try {
  std::ios::sync_with_stdio(false);
  for (std::string line; std::getline(std::cin, line);)
    std::cout << lathe::to_line(lathe::answer(line)) << std::endl;
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
