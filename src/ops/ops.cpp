#include "ops/ops.h"

namespace lathe {

std::string_view name_of(const Op& op) {
  constexpr std::string_view kActions[] = {"gather", "arrive", "clear", "reduce", "collect"};
  if (const auto* shard = std::get_if<ShardOp>(&op)) return kActions[static_cast<int>(shard->action)];
  return std::visit([](const auto& kind) { return kind.kName; }, op);
}

std::string_view access_of(const Op& op) {
  return std::visit([](const auto& kind) { return kind.kAccess; }, op);
}

}  // namespace lathe
