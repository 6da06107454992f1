#include "data/examples/prompts.h"

#include "chat/reasoning.h"
#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "data/examples/layout.h"
#include "data/readers/records.h"
#include "formats/fields.h"

namespace lathe {
namespace {

void require_tokenizer(const TextFormat& format) {
  if (!format.tokenizer) fail_input("text needs a tokenizer, and the model has none. Add one, or give ids.");
}

[[noreturn]] void refuse_id(const Json& id, int64_t vocabulary) {
  fail_input(
      "{} is not one of the model's ids, which are whole numbers from 0 to {}. Use the model's own "
      "tokenizer.",
      to_line(id), vocabulary - 1);
}

std::vector<TokenId> given_ids(const Json& list, int64_t vocabulary) {
  if (!list.is_array()) fail_input("\"ids\" is of type {}. Make it a list of numbers.", list.type_name());
  std::vector<TokenId> ids;
  for (const Json& id : list) {
    if (!id.is_number_unsigned() || id.get<uint64_t>() >= static_cast<uint64_t>(vocabulary))
      refuse_id(id, vocabulary);
    ids.push_back(id.get<TokenId>());
  }
  return ids;
}

std::vector<TokenId> scored_ids(const RowContent& content, const TextFormat& format) {
  if (const auto* chat = std::get_if<Conversation>(&content)) return lay_out_transcript(*chat, format, false);
  const auto* pair = std::get_if<Pair>(&content);
  return format.tokenizer->encode(pair ? pair->request() : std::get<std::string>(content), true).ids;
}

// A chat's last message, if it is the assistant's.
std::optional<Json> take_answer(Conversation& chat) {
  if (chat.messages.size() < 2 || chat.messages.back()["role"] != "assistant") return {};
  Json answer = std::move(chat.messages.back());
  chat.truncate(chat.messages.size() - 1);
  return answer;
}

std::vector<TokenId> row_ids(const Json& row, const RowKeys& keys, const TextFormat& format, PromptUse use,
                             int64_t vocabulary) {
  const Json* given =
      keys.prompt.empty() ? find_any(row, {"ids", "input_ids"}) : &require_field(row, keys.prompt);
  if (given && (keys.prompt.empty() || (given->is_array() && !given->empty() && given->front().is_number())))
    return given_ids(*given, vocabulary);
  auto shape = find_prompt_shape(row, keys);
  if (!shape) {
    fail_input(
        "the row has no prompt, messages or ids that are not null (found {}). Add one, or name the key with "
        "--prompt-key.",
        list_keys(row));
  }
  require_tokenizer(format);
  const Json* answer = shape->second.empty() ? nullptr : find_field(row, shape->second);
  if (use == PromptUse::generate || !answer || answer->is_null()) shape->second.clear();
  RowContent content = read_row(row, *shape);
  std::vector<TokenId> ids;
  if (use == PromptUse::generate) {
    ids = question_of(std::move(content), format).prompt;
  } else {
    LaidOutRow trained = shape->second.empty() ? LaidOutRow() : lay_out_row(content, format);
    ids = trained.examples.empty() ? scored_ids(content, format) : std::move(trained.examples.back().ids);
  }
  for (const TokenId id : ids) {
    if (id >= vocabulary) refuse_id(id, vocabulary);
  }
  return ids;
}

}  // namespace

std::vector<TokenId> encode_prompt(const std::string& prompt, const TextFormat& format) {
  require_tokenizer(format);
  return lay_out_prompt(Pair{.prompt = prompt}, format);
}

std::vector<TokenId> encode_chat(const Json& messages, const TextFormat& format) {
  return encode_chat(messages, Json(), Json(), format);
}

std::vector<TokenId> encode_chat(const Json& messages, const Json& tools, const Json& template_kwargs,
                                 const TextFormat& format) {
  require_tokenizer(format);
  Conversation chat{.template_kwargs = template_kwargs};
  chat.set_tools(tools);
  chat.add_all(messages, "messages");
  return lay_out_transcript(std::move(chat), format, true);
}

Question question_of(RowContent content, const TextFormat& format) {
  std::string answer;
  if (auto* chat = std::get_if<Conversation>(&content)) {
    if (const auto message = take_answer(*chat)) answer = content_with_calls(*message);
  } else if (const auto* pair = std::get_if<Pair>(&content)) {
    answer = pair->completion;
  }
  return {lay_out_prompt(content, format), without_reasoning(answer)};
}

std::vector<PromptRow> read_prompts(const Path& path, const ReadOptions& options, const TextFormat& format,
                                    PromptUse use, int64_t vocabulary) {
  std::vector<PromptRow> prompts;
  bool loses_input = false;
  for (RecordFile file(path, true, options);; file.next_block()) {
    for (int64_t index = 0; index < file.size(); ++index) {
      file.visit(index, [&](const Json& row) {
        prompts.push_back({row_ids(row, options.keys, format, use, vocabulary), file.line(index)});
        if (prompts.back().ids.empty()) fail_input("the prompt is empty. Fill it in or remove the row.");
        loses_input = loses_input ||
                      (options.keys.prompt.empty() && options.keys.input.empty() && has_instance_input(row));
      });
    }
    if (file.is_last_block()) break;
  }
  if (loses_input) {
    warn(
        fmt::format("{}: the inputs under \"instances\" are not read here. To add them, pass --input-key "
                    "instances.0.input.",
                    path.string()));
  }
  return prompts;
}

bool holds_rows(const Path& path, const std::string& encoding) {
  if (const auto named = format_by_name(path)) return named != DataFormat::text;
  std::error_code ignored;
  return !std::filesystem::is_regular_file(path, ignored) ||
         RecordFile(path, false, ReadOptions{.encoding = encoding}).holds_rows();
}

}  // namespace lathe
