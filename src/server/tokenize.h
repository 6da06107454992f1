#pragma once

#include <string>

#include "server/catalog.h"

// The answers of /tokenize and /detokenize, with vLLM's names. They throw ApiError or InputError.
namespace lathe::server {

std::string answer_tokenize(const std::string& body, const Catalog& catalog);
std::string answer_detokenize(const std::string& body, const Catalog& catalog);

}  // namespace lathe::server
