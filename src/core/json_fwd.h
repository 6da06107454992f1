#pragma once

#include <nlohmann/json_fwd.hpp>

namespace lathe {

template <class Key, class T, class... Ignored>
class OrderedMap;

// Keeps keys in file order, which chat templates can observe.
using Json = nlohmann::basic_json<OrderedMap>;

}  // namespace lathe
