#include "server/requests/sampling_parameters.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/ascii.h"
#include "server/requests/output_parameters.h"

namespace lathe::server {
namespace {

constexpr size_t kMaxListItems = 32, kLongestListItem = 256, kMaxListedTokens = 1024;

// Where the server differs from the command line, to follow OpenAI's API or to bound a request's work.
struct Difference {
  const char* flag;
  const char* parameter;
  std::optional<Range> range;
};

constexpr Difference kDifferences[] = {
    {"-n", "n", Range{1, 128}},
    {"--max-new-tokens", "max_tokens", Range{0, kSize.most}},
    {"--logprobs", "logprobs_kind"},
    {"--temperature", "temperature", Range{0, 2}},
    {"--top-k", "top_k", Range{-1, INT32_MAX}},
    {"--presence-penalty", "presence_penalty", Range{-2, 2}},
    {"--frequency-penalty", "frequency_penalty", Range{-2, 2}},
};

// One string stands for a list of one.
std::vector<std::string> read_strings(Parameters& p, const std::string& name, const Json& given) {
  std::vector<std::string> items;
  for (const Json& item : given.is_array() ? given : Json::array({given})) {
    if (item.is_string()) items.push_back(item.get<std::string>());
    if (!item.is_string() || items.size() > kMaxListItems || items.back().size() > kLongestListItem)
      p.refuse(name,
               fmt::format("expected up to {} strings of up to {} bytes.", kMaxListItems, kLongestListItem));
  }
  return items;
}

std::string read_whole(Parameters& p, const std::string& name, const Json& given, const Field& field) {
  if (!std::holds_alternative<uint64_t*>(field.variable)) {
    return std::to_string(
        *p.number(name, static_cast<int64_t>(field.range.least), static_cast<int64_t>(field.range.most)));
  }
  // A seed may be any 64 bits, and clients send negative ones too.
  if (!given.is_number_integer()) p.refuse(name, "expected a whole number.");
  return std::to_string(given.get<uint64_t>());
}

std::string read_choice(Parameters& p, const std::string& name, const std::vector<std::string>& choices) {
  std::string word = *p.text(name);
  if (std::find(choices.begin(), choices.end(), word) != choices.end()) return word;
  p.refuse(name, fmt::format("expected {} or {}.", fmt::join(choices.begin(), choices.end() - 1, ", "),
                             choices.back()));
}

void read_field(Parameters& p, const std::string& name, const Field& field) {
  const Json* given = p.find(name);
  if (given == nullptr) return;
  switch (field.type) {
    case FieldType::boolean: return field.set({p.flag(name) ? "true" : "false"});
    case FieldType::integer: return field.set({read_whole(p, name, *given, field)});
    case FieldType::real:
      return field.set({fmt::format("{}", *p.number(name, field.range.least, field.range.most))});
    case FieldType::text: return field.set({*p.text(name)});
    case FieldType::choice: return field.set({read_choice(p, name, field.choices)});
    case FieldType::list: return field.set(read_strings(p, name, *given));
  }
}

std::vector<TokenBias> read_logit_bias(Parameters& p, const Model& model) {
  std::optional<Parameters> entries = p.object("logit_bias");
  if (!entries) return {};
  const Json& given = p.require("logit_bias");
  if (given.size() > kMaxListedTokens)
    p.refuse("logit_bias", fmt::format("expected up to {} tokens.", kMaxListedTokens));
  const int64_t vocabulary = model.architecture.vocabulary();
  std::vector<TokenBias> biases;
  for (const auto& entry : given.items()) {
    const auto id = parse_number<TokenId>(entry.key());
    if (!id || *id < 0 || *id >= vocabulary)
      p.refuse("logit_bias", fmt::format("expected ids from 0 to {} as its keys.", vocabulary - 1));
    if (const auto bias = entries->number<float>(entry.key(), -100, 100)) biases.push_back({*id, *bias});
  }
  return biases;
}

void read_table(Parameters& p, Api api, int64_t& samples, Sampling& sampling) {
  int64_t batch = 0;
  Fields fields;
  add_generation_fields(fields, samples, batch, sampling);
  fields.remove("--batch");       // it belongs to the server, and not to a request
  fields.remove("--logit-bias");  // which is an object here
  for (Field& field : fields) {
    if (field.is_path || field.is_internal) continue;  // a client may not name the server's files
    std::string name = field.keyword();
    for (const Difference& difference : kDifferences) {
      if (field.name != difference.flag) continue;
      name = difference.parameter;
      field.range = difference.range.value_or(field.range);
    }
    read_field(p, name, field);
    if (p.find(name)) field.origin = Origin::direct;
    field.given_as = name;
  }
  if (api != Api::text) {
    read_field(p, api == Api::chat ? "max_completion_tokens" : "max_output_tokens",
               *fields.find("--max-new-tokens"));
  }
  if (sampling.top_k == -1) sampling.top_k = 0;  // vLLM's way to say "off"
  fields.resolve();
}

}  // namespace

void read_sampling(Parameters& p, Api api, Request& request) {
  Sampling& sampling = request.sampling;
  sampling.do_sample = true;
  sampling.max_new_tokens = api == Api::text ? 16 : static_cast<int64_t>(kSize.most);
  read_table(p, api, request.samples, sampling);
  sampling.logit_bias = read_logit_bias(p, *request.model);
  if (const auto format = p.object("response_format")) read_format(*format, sampling.constraint);
  read_structured_outputs(p, sampling.constraint);

  if (const Json* ids = p.find("stop_token_ids")) {
    request.stop_tokens = read_ids(p, "stop_token_ids", *ids, *request.model);
    if (ids->size() > kMaxListedTokens)
      p.refuse("stop_token_ids", fmt::format("expected up to {} tokens.", kMaxListedTokens));
  }
  request.skip_special_tokens = p.flag("skip_special_tokens", true);
  p.allow_only("include_stop_str_in_output", false);
  if (const Json* best_of = p.find("best_of"); best_of && *best_of != 1 && *best_of != request.samples)
    p.refuse("best_of", "Lathe supports only a value equal to n.", "unsupported_value");
}

}  // namespace lathe::server
