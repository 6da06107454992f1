#include "server/requests/parameters.h"

#include <algorithm>

namespace lathe::server {
namespace {

constexpr int64_t kMaxKeys = 20000;

int64_t count_keys(const Json& value) {
  if (!value.is_structured()) return 0;
  int64_t keys = value.is_object() ? std::ssize(value) : 0;
  for (const Json& item : value) keys += count_keys(item);
  return keys;
}

}  // namespace

Json parse_body(const std::string& body) {
  Json json = parse_json(body, "the body");
  if (!json.is_object()) fail_input("the body is of type {}. Send a JSON object.", json.type_name());
  int64_t keys = count_keys(json);
  if (const auto tools = json.find("tools"); tools != json.end() && tools->is_string())
    keys += count_keys(parse_json_or_null(tools->get_ref<const std::string&>()));
  if (keys > kMaxKeys) fail_input("the body has more than {} keys. Send fewer messages or tools.", kMaxKeys);
  return json;
}

int32_t read_adapter(Parameters& p, const Catalog& catalog) {
  if (catalog.served.size() > 1) p.require("model");
  return catalog.adapter_named(p.text("model").value_or(catalog.served.front().name));
}

std::vector<TokenId> read_ids(const Parameters& p, const std::string& name, const Json& given,
                              const Model& model) {
  const int64_t vocabulary = model.architecture.vocabulary();
  const auto is_id = [&](const Json& id) {
    return id.is_number_unsigned() && id.get<uint64_t>() < static_cast<uint64_t>(vocabulary);
  };
  if (!given.is_array() || !std::all_of(given.begin(), given.end(), is_id))
    p.refuse(name, fmt::format("expected a list of ids from 0 to {}.", vocabulary - 1));
  return given.get<std::vector<TokenId>>();
}

}  // namespace lathe::server
