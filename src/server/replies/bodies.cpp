#include "server/replies/bodies.h"

#include "core/json.h"

namespace lathe::server {
namespace {

Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json model_entry(const Catalog& catalog, int32_t adapter, int64_t created) {
  return {{"id", catalog.served[adapter].name},
          {"object", "model"},
          {"created", created},
          {"owned_by", "lathe"},
          {"parent", adapter == 0 ? Json() : Json(catalog.served.front().name)},
          {"max_model_len", catalog.context}};
}

}  // namespace

Json error_object(const ApiError& error) {
  const char* type = error.status >= 500   ? "server_error"
                     : error.status == 429 ? "rate_limit_error"
                                           : "invalid_request_error";
  return {{"message", error.what()},
          {"type", type},
          {"param", or_null(error.param)},
          {"code", or_null(error.code)}};
}

std::string error_body(const ApiError& error) { return to_line({{"error", error_object(error)}}); }

std::string model_body(const Catalog& catalog, int32_t adapter, int64_t created) {
  return to_line(model_entry(catalog, adapter, created));
}

std::string models_body(const Catalog& catalog, int64_t created) {
  Json models = Json::array();
  for (int32_t i = 0; i < std::ssize(catalog.served); ++i) models.push_back(model_entry(catalog, i, created));
  return to_line({{"object", "list"}, {"data", models}});
}

std::string as_event(std::string_view data) { return fmt::format("data: {}\n\n", data); }

}  // namespace lathe::server
