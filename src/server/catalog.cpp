#include "server/catalog.h"

#include "server/api_error.h"

namespace lathe::server {

int32_t Catalog::adapter_named(const std::string& name) const {
  for (const auto field : {&ServedModel::name, &ServedModel::source}) {
    for (int32_t i = 0; i < std::ssize(served); ++i) {
      if (served[i].*field == name) return i;
    }
  }
  std::string names;
  for (const ServedModel& one : served) names += (names.empty() ? "" : ", ") + one.name;
  throw ApiError(404, fmt::format("there is no model {:.200}. This server has {}.", name, names),
                 "model_not_found", "model");
}

}  // namespace lathe::server
