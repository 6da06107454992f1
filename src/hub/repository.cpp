#include "hub/repository.h"

#include <algorithm>
#include <cctype>

namespace lathe {
namespace {

bool is_name_part(std::string_view part) {
  constexpr size_t kLongest = 96;
  const auto is_word = [](unsigned char c) { return c < 128 && (std::isalnum(c) != 0 || c == '_'); };
  return !part.empty() && part.size() <= kLongest && is_word(part.front()) && is_word(part.back()) &&
         std::all_of(part.begin(), part.end(), [&](char c) { return is_word(c) || c == '-' || c == '.'; }) &&
         part.find("--") == part.npos && part.find("..") == part.npos;
}

}  // namespace

bool is_repository_name(std::string_view name) {
  const size_t slash = name.find('/');
  return is_name_part(name.substr(0, slash)) && is_name_part(name.substr(slash + 1));
}

}  // namespace lathe
