#pragma once

#include <string>
#include <string_view>

#include "core/json_fwd.h"
#include "server/api_error.h"
#include "server/catalog.h"

// The JSON of errors and of the list of models.
namespace lathe::server {

Json error_object(const ApiError& error);
std::string error_body(const ApiError& error);
std::string model_body(const Catalog& catalog, int32_t adapter, int64_t created);
std::string models_body(const Catalog& catalog, int64_t created);

// One server-sent event.
std::string as_event(std::string_view data);

}  // namespace lathe::server
