#include "data/examples/prompts.h"

#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "data/corpus/documents.h"
#include "data/examples/layout.h"
#include "data/readers/records.h"
#include "formats/fields.h"
#include "text/text_file.h"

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

std::vector<TokenId> row_ids(const Json& row, const std::string& prompt_key, const TextFormat& format,
                             PromptUse use, int64_t vocabulary) {
  const Json* given =
      prompt_key.empty() ? find_any(row, {"ids", "input_ids"}) : &require_field(row, prompt_key);
  if (given && (prompt_key.empty() || (given->is_array() && !given->empty() && given->front().is_number())))
    return given_ids(*given, vocabulary);
  auto shape = find_prompt_shape(row, prompt_key);
  if (!shape) {
    fail_input(
        "the row has no prompt, messages or ids that are not null (found {}). Add one, or name the key with "
        "--prompt-key.",
        list_keys(row));
  }
  require_tokenizer(format);
  const Json* answer = shape->second.empty() ? nullptr : find_field(row, shape->second);
  if (use == PromptUse::generate || !answer || answer->is_null()) shape->second.clear();
  const RowContent content = read_row(row, *shape);
  TemplateGaps gaps;
  std::vector<TokenId> ids = use == PromptUse::generate ? lay_out_prompt(content, format)
                             : shape->second.empty()    ? scored_ids(content, format)
                                                        : lay_out_example(content, format, gaps).ids;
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
  return encode_chat(messages, Json(), format);
}

std::vector<TokenId> encode_chat(const Json& messages, const Json& tools, const TextFormat& format) {
  require_tokenizer(format);
  Conversation chat;
  chat.add_all(messages, "messages");
  chat.set_tools(tools);
  return lay_out_transcript(chat, format, true);
}

std::vector<PromptRow> read_prompts(const Path& path, const std::string& prompt_key, const TextFormat& format,
                                    PromptUse use, int64_t vocabulary) {
  std::vector<PromptRow> prompts;
  bool loses_input = false;
  for (RecordFile file(path, true, {.prompt = prompt_key});; file.next_block()) {
    for (int64_t index = 0; index < file.size(); ++index) {
      file.visit(index, [&](const Json& row) {
        prompts.push_back({row_ids(row, prompt_key, format, use, vocabulary), file.line(index)});
        if (prompts.back().ids.empty()) fail_input("the prompt is empty. Fill it in or remove the row.");
        loses_input = loses_input || (prompt_key.empty() && has_instance_input(row));
      });
    }
    if (file.is_last_block()) break;
  }
  if (loses_input) {
    warn(fmt::format(
        "{}: the inputs under \"instances\" are not read here. Put \"input\" beside \"instruction\".",
        path.string()));
  }
  return prompts;
}

bool holds_rows(const Path& path) {
  if (const auto named = format_by_name(path)) return named != DataFormat::text;
  std::error_code ignored;
  return !std::filesystem::is_regular_file(path, ignored) || RecordFile(path, false).holds_rows();
}

std::string read_text(const Path& path) { return decode_text_file(path); }

std::vector<TokenId> read_token_stream(const Path& path, const std::string& text_key,
                                       const TextFormat& format, ThreadPool& threads) {
  require_tokenizer(format);
  std::vector<TokenId> stream;
  const auto append = [&](std::span<const TokenId> ids, bool, int64_t) {
    stream.insert(stream.end(), ids.begin(), ids.end());
  };
  for (const Path& file : data_files({path})) {
    if (const int64_t empty = encode_documents(file, text_key, format, threads, append))
      warn(
          fmt::format("{}: rows left out because they have no text: {}", file.string(), format_count(empty)));
  }
  return stream;
}

}  // namespace lathe
