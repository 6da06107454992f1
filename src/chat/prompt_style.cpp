#include "chat/prompt_style.h"

#include <algorithm>

#include "core/ascii.h"
#include "core/error.h"
#include "core/json.h"
#include "formats/repository_files.h"
#include "text/text_file.h"
#include "text/tokenizer/file_names.h"
#include "text/tokenizer/plain_text.h"
#include "text/utf8.h"

namespace lathe {
namespace {

constexpr std::string_view kMark = "{# lathe_prompt_style_v1 #}";
constexpr std::string_view kInstruction = "{instruction}", kInput = "{input}", kOutput = "{output}";
constexpr size_t kLongestStyle = 1 << 20;

bool contains(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

// Texts with placeholders such as {instruction}.
struct StyleLayout {
  std::string with_input, without_input;  // a request
  std::string closing;                    // follows an answer
};

// {Prompt} and {{ instruction }} become {instruction}, and so on. Other braces are text.
std::string with_standard_placeholders(std::string_view text, const std::string& file) {
  std::string result;
  for (size_t at = 0; at < text.size();) {
    const size_t braces = text.substr(at).starts_with("{{") ? 2 : 1;
    const size_t end = text[at] == '{' ? text.find_first_of("{}\n", at + braces) : text.npos;
    const bool is_closed = end != text.npos && text.substr(end).starts_with(std::string(braces, '}'));
    const std::string name =
        is_closed ? lower_case(trimmed(text.substr(at + braces, end - at - braces))) : "";
    if (name.empty() || name.find_first_not_of("abcdefghijklmnopqrstuvwxyz_") != name.npos) {
      result += text[at++];
      continue;
    }
    if (is_one_of(name, {"instruction", "prompt", "question"})) {
      result += kInstruction;
    } else if (is_one_of(name, {"input", "context"})) {
      result += kInput;
    } else if (is_one_of(name, {"output", "response", "completion", "answer"})) {
      result += kOutput;
    } else {
      fail_input("{}:{}: {{{}}} is not a place. Use {}, {} and {}, or write a Jinja chat template.", file,
                 1 + std::count(text.begin(), text.begin() + at, '\n'), name, kInstruction, kInput, kOutput);
    }
    at = end + braces;
  }
  return result;
}

// Drops each paragraph that has the input but not the instruction. The last paragraph always stays, because
// it opens the answer.
std::string without_input(std::string_view request) {
  std::string kept;
  for (size_t end = 0; (end = request.find("\n\n")) != request.npos; request.remove_prefix(end + 2)) {
    const std::string_view paragraph = request.substr(0, end + 2);
    if (contains(paragraph, kInstruction) || !contains(paragraph, kInput)) kept += paragraph;
  }
  return replace_all(kept.append(request), kInput, "");
}

StyleLayout read_layout(std::string_view written, const std::string& file) {
  const std::string text = with_standard_placeholders(written, file);
  const size_t output = std::min(text.find(kOutput), text.size());
  const std::string request = text.substr(0, output);
  const std::string closing = text.substr(std::min(output + kOutput.size(), text.size()));
  if (!contains(request, kInstruction)) {
    fail_input(
        "{}: has no {} before the answer. Put it where the request goes, or write a Jinja chat template.",
        file, kInstruction);
  }
  if (contains(closing, kInstruction) || contains(closing, kInput) || contains(closing, kOutput))
    fail_input("{}: a place follows {}. Make the answer the last one.", file, kOutput);
  // Blank lines at the end of the file would be trained as the end of every answer.
  return {request, without_input(request), trimmed(closing).empty() ? "" : closing};
}

// A line of Jinja that writes `text`, with the given expressions for its placeholders.
std::string writing(std::string_view text, std::string_view instruction = "", std::string_view input = "") {
  const auto spliced = [](std::string_view expression) { return fmt::format("\" + {} + \"", expression); };
  return fmt::format(
      "{{{{- {} -}}}}",
      replace_all(replace_all(to_line(text), kInstruction, spliced(instruction)), kInput, spliced(input)));
}

// Rendered chats are tokenized without special tokens, so the template has to write what the tokenizer would
// put before plain text. That is its BOS, and perhaps a space.
std::string opening_for(const Tokenizer& tokenizer, std::string_view request) {
  const std::vector<TokenId> wanted = encode_opening(tokenizer, request).ids;
  if (tokenizer.encode(request, false).ids == wanted || wanted.empty()) return "";
  const std::string bos = tokenizer.token_bytes(wanted[0], false);
  const auto fits = [&](const std::string& opening) {
    return tokenizer.encode(opening + std::string(request), false).ids == wanted;
  };
  return !fits(bos) && fits(bos + " ") ? bos + " " : bos;
}

// A message's content is the instruction followed by the input. Lathe also passes the two as separate fields.
std::string to_jinja(const StyleLayout& layout, const TextFormat& format) {
  const std::string end = format.end_of_text ? format.tokenizer->token_bytes(*format.end_of_text, false) : "";
  return fmt::format(R"({}
{{%- for message in messages -%}}
  {{%- if message.role == "system" -%}}
    {{{{- message.content + "\n\n" -}}}}
  {{%- elif message.role == "assistant" -%}}
    {{{{- message.content -}}}}{}
  {{%- elif message.input -%}}
    {}
  {{%- else -%}}
    {}
  {{%- endif -%}}
{{%- endfor -%}}
)",
                     writing(opening_for(*format.tokenizer, layout.without_input)),
                     writing(contains(layout.closing, end) ? layout.closing : layout.closing + end),
                     writing(layout.with_input,
                             contains(layout.with_input, kInput) ? "message.instruction" : "message.content",
                             "message.input"),
                     writing(layout.without_input, "message.content"));
}

std::string source_of(const std::string& style, const TextFormat& format) {
  if (lower_case(style) == "alpaca")
    return to_jinja({alpaca_prompt(kInstruction, kInput), alpaca_prompt(kInstruction, "")}, format);
  if (!is_present(style))
    fail_input("--prompt-style {}: there is no such file. Give alpaca, or a template file.", style);
  TextStream stream(style);
  std::string text = stream.read(kLongestStyle);
  if (!stream.has_ended())
    fail_input("{}: is 1 MiB or more, so it is no template. Name another file.", style);
  if (text.ends_with('\n')) text.pop_back();  // editors add it, and Jinja drops it too
  const bool is_jinja = contains(text, "{%") || (contains(text, "{{") && contains(text, "messages"));
  if (!is_jinja) return to_jinja(read_layout(text, style), format);
  if (!contains(text, "messages"))
    fail_input("{}: this Jinja template never reads messages. Loop over them, or write plain text with {}.",
               style, kInstruction);
  return text;
}

}  // namespace

std::string alpaca_prompt(std::string_view instruction, std::string_view input) {
  return fmt::format(
      "Below is an instruction that describes a task{}. Write a response that appropriately completes the "
      "request.\n\n### Instruction:\n{}\n\n{}### Response:",
      input.empty() ? "" : ", paired with an input that provides further context", instruction,
      input.empty() ? "" : fmt::format("### Input:\n{}\n\n", input));
}

// The tokenizer is loaded again from its new files, so that it behaves now as it will after saving.
TextFormat with_prompt_style(const TextFormat& format, const std::string& style) {
  std::string source = source_of(style, format);
  if (!contains(source, kMark)) source += kMark;
  FileSet files = format.tokenizer->files();
  files.contents.erase(tokenizer_files::kToolTemplate);
  files.contents[tokenizer_files::kChatTemplate] = source;
  ChatTemplate chat = ChatTemplate::with_tokens_of(files, source, style);
  return {Tokenizer::load(std::move(files)), std::move(chat), format.end_of_text};
}

bool has_prompt_style(const TextFormat& format) {
  return format.chat && contains(format.chat->source(), kMark);
}

void save_prompt_style(const TextFormat& format, const Path& folder) {
  if (format.chat && has_prompt_style(format))
    return write_file(folder / tokenizer_files::kChatTemplate, format.chat->source());
  if (const auto earlier = saved_prompt_style(folder)) std::filesystem::remove(*earlier);
}

std::optional<std::string> saved_prompt_style(const Path& folder) {
  const Path file = folder / tokenizer_files::kChatTemplate;
  return is_present(file) && contains(read_file(file), kMark) ? std::optional(file.string()) : std::nullopt;
}

}  // namespace lathe
