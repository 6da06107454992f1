#include "models/model.h"

#include <algorithm>

#include "core/error.h"
#include "core/json.h"
#include "models/end_of_turn.h"
#include "models/registry.h"
#include "models/wrappers.h"

namespace lathe {

std::optional<TokenId> end_of_turn(const TextFormat& text) {
  if (!text.chat) return {};
  try {
    const RenderedChat chat = text.chat->render_for_training(
        {{{"role", "user"}, {"content", "a"}}, {{"role", "assistant"}, {"content", "b"}}}, nullptr);
    const std::vector<TokenId> ids =
        text.tokenizer->encode(std::string_view(chat.text).substr(0, chat.answers.at(0).end), false).ids;
    if (!ids.empty() && text.tokenizer->is_special(ids.back())) return ids.back();
  } catch (const InputError&) {
    // A template may refuse this chat and still render the user's; it reports its own faults when it is used.
  }
  return {};
}

Model Model::from_config(const Json& config, const std::string& origin, DType stored) {
  const Config settings(config, origin);
  Model model{.name = origin,
              .config = std::make_shared<const Json>(config),
              .generation_config = std::make_shared<const Json>(Json::object()),
              .architecture = read_architecture(settings),
              .stop_tokens = text_config(settings).ids("eos_token_id")};
  for (Parameter& parameter : model.graph().parameters) parameter.stored = stored;
  return model;
}

int64_t Model::parameter_count(bool trained_only) const {
  int64_t count = 0;
  for (const Parameter& parameter : graph().parameters)
    count += parameter.trained || !trained_only ? parameter.size() : 0;
  return count;
}

void Model::set_text(std::shared_ptr<const Tokenizer> tokenizer, std::optional<ChatTemplate> chat) {
  text = {std::move(tokenizer), std::move(chat)};
  text.end_of_text = text.tokenizer->eos();
  if (!text.end_of_text && !stop_tokens.empty()) text.end_of_text = stop_tokens.front();
  for (const std::optional<TokenId> id : {text.end_of_text, end_of_turn(text)}) {
    if (id) add_stop_token(*id);
  }
}

void Model::add_stop_token(TokenId id) {
  if (std::find(stop_tokens.begin(), stop_tokens.end(), id) == stop_tokens.end()) stop_tokens.push_back(id);
}

const TextFormat& Model::required_text() const {
  if (!text.tokenizer && name.ends_with(".gguf"))
    fail_input("{}: holds no tokenizer. Give token ids, or convert the model again with its tokenizer.",
               name);
  if (!text.tokenizer)
    fail_input("{}: holds no tokenizer.json or tokenizer.model. Copy the model's tokenizer files there.",
               tokenizer_folder.empty() ? name : tokenizer_folder.string());
  return text;
}

void Model::check_ids(std::span<const TokenId> ids, const std::string& where) const {
  for (const TokenId id : ids) {
    if (id >= 0 && id < architecture.vocabulary()) continue;
    fail_input("{} holds token {}, but the model has only {} tokens. Use the tokenizer that belongs to it.",
               where, id, architecture.vocabulary());
  }
}

void Model::check_length(int64_t length, const std::string& where) const {
  if (length <= architecture.position_limit()) return;
  fail_input("{} takes {} positions, but the model has only {}. Make it shorter.", where, length,
             architecture.position_limit());
}

void Model::check_layout(const RankLayout& layout, Workload workload) const {
  if (layout.ranks == 1 && layout.parallelism == Parallelism()) return;
  const std::string family = config ? config->value("model_type", "") : "";
  lathe::check_layout(graph(), family.empty() ? name : fmt::format("this {} model", family), layout,
                      workload);
}

Session Model::make_session(DeviceContext& device, uint64_t seed, std::optional<int64_t> zero_stage) const {
  return {device, graph().parameters, make_source(tensors, seed, device.threads), zero_stage};
}

Session Model::make_session(DeviceContext& device, const Program& program) const {
  return {device, program.graph.parameters, make_source(tensors, 0, device.threads)};
}

}  // namespace lathe
