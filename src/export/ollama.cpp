// Ollama's templates are Go's, not Jinja. This learns what a chat template puts around the messages by
// rendering small chats, and writes a Go template that puts the same there.
#include <algorithm>
#include <cctype>

#include "checkpoints/gguf/gguf_export.h"
#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"

namespace lathe {
namespace {

using Texts = std::vector<std::string>;

// The texts before, between and after the messages of a chat that waits for an answer. Empty if the template
// refuses the chat, or does not show each message once and in order.
Texts frame_of(const ChatTemplate& chat, bool system, int turns) {
  Json messages = Json::array();
  const auto add = [&](const char* role) {
    messages.push_back({{"role", role}, {"content", fmt::format("LatheMessage{}Marker", messages.size())}});
  };
  if (system) add("system");
  for (int i = 0; i < 2 * turns - 1; ++i) add(i % 2 == 0 ? "user" : "assistant");
  std::string rest;
  try {
    rest = chat.render(messages, nullptr, true);
  } catch (const InputError&) {
    return {};
  }
  Texts frame;
  for (const Json& message : messages) {
    const std::string marker = message["content"];
    const size_t at = rest.find(marker);
    if (at == rest.npos || at != rest.rfind(marker)) return {};
    frame.push_back(rest.substr(0, at));
    rest.erase(0, at + marker.size());
  }
  frame.push_back(rest);
  return frame;
}

// An action that prints `text`. A Modelfile has no escapes and drops what is not printable, but Go's strings
// have them, so nothing in a text can end the template or start an action.
std::string printing(std::string_view text) {
  std::string escaped;
  for (const unsigned char c : text) {
    const bool plain = c >= ' ' && c <= '~' && c != '"' && c != '\\' && c != '{' && c != '}';
    escaped += plain ? std::string(1, static_cast<char>(c)) : c == '\n' ? "\\n" : fmt::format("\\x{:02x}", c);
  }
  return text.empty() ? "" : "{{ \"" + escaped + "\" }}";
}

std::string go_template(const Model& model) {
  if (!model.text.chat) return "{{ .Prompt }}";
  const ChatTemplate& chat = *model.text.chat;
  const Texts single = frame_of(chat, false, 1), with_system = frame_of(chat, true, 1);
  const Texts two_turns = frame_of(chat, false, 2);
  if (single.empty()) {
    warn("the chat template has no form that Ollama takes, so the Modelfile passes prompts as they are.");
    return "{{ .Prompt }}";
  }
  // Ollama adds the BOS itself.
  const std::optional<TokenId> bos = ids_around_text(model).before;
  const std::string bos_text = bos ? model.text.tokenizer->token_bytes(*bos, true) : "";
  const auto opening = [&](const std::string& text) {
    return printing(std::string_view(text).substr(text.starts_with(bos_text) ? bos_text.size() : 0));
  };
  std::string start = opening(single[0]);
  if (!with_system.empty()) {
    start = "{{ if .System }}" + opening(with_system[0]) + "{{ .System }}" + printing(with_system[1]) +
            "\n{{- else }}" + start + "{{ end }}";
  }
  const std::string& prompt_end = single[1];
  if (two_turns.empty()) return start + "\n{{- .Prompt }}" + printing(prompt_end) + "{{ .Response }}";

  const std::string &before_answer = two_turns[1], &before_question = two_turns[2];
  const auto holds_for_three_turns = [&](Texts frame, bool system) {
    frame.back() = before_answer;
    frame.insert(frame.end(), {before_question, before_answer, before_question, prompt_end});
    return frame == frame_of(chat, system, 3);
  };
  if (!holds_for_three_turns(single, false) ||
      (!with_system.empty() && !holds_for_three_turns(with_system, true)))
    warn("the Modelfile's template lays out chats of several turns differently from the model's own.");
  return start + "\n{{- $role := \"system\" }}{{ range .Messages }}" + "\n{{- if eq .Role \"assistant\" }}" +
         printing(before_answer) + "{{ .Content }}{{ $role = .Role }}" +
         "\n{{- else if eq .Role \"user\" }}{{ if ne $role \"system\" }}" + printing(before_question) +
         "{{ end }}{{ .Content }}{{ $role = .Role }}" +
         "\n{{- end }}{{ end }}{{ if ne $role \"assistant\" }}" + printing(prompt_end) + "{{ end }}";
}

// Whether a Modelfile gives `text` back from between two quotes.
bool can_quote(const std::string& text) {
  return !text.empty() && !text.starts_with('"') &&
         std::none_of(text.begin(), text.end(), [](unsigned char c) { return std::iscntrl(c); });
}

}  // namespace

std::string modelfile_for(const Model& model, const Path& gguf) {
  const std::string name = "./" + gguf.filename().string();
  if (!can_quote(name))
    fail_input("--out: a Modelfile cannot name a file with control characters. Choose another.");
  std::string text = fmt::format("FROM \"{}\"\nTEMPLATE \"\"\"{}\"\"\"\n", name, go_template(model));
  for (const TokenId id : model.stop_tokens) {
    const std::string stop = model.text.tokenizer ? model.text.tokenizer->token_bytes(id, false) : "";
    if (can_quote(stop) && model.text.tokenizer->is_special(id)) text += "PARAMETER stop \"" + stop + "\"\n";
  }
  const Config generation(*model.generation_config, model.name);
  if (generation.has("top_k")) text += fmt::format("PARAMETER top_k {}\n", generation.index("top_k", 0));
  for (const char* key : {"temperature", "top_p", "min_p"}) {
    if (generation.has(key)) text += fmt::format("PARAMETER {} {}\n", key, generation.number(key));
  }
  // Ollama's own default is a penalty.
  return text + fmt::format("PARAMETER repeat_penalty {}\n", generation.number("repetition_penalty", 1));
}

}  // namespace lathe
