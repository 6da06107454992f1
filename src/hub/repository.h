#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace lathe {

enum class RepositoryType : uint8_t { model, dataset };

struct HubRepository {
  RepositoryType type = RepositoryType::model;
  std::string name;  // owner/name

  const char* noun() const { return type == RepositoryType::model ? "model" : "dataset"; }
  // As in the address of its page.
  std::string url_path() const { return type == RepositoryType::model ? name : "datasets/" + name; }
};

// Whether the hub allows `name`, with or without an owner. Such a name is safe in a path and in an address.
bool is_repository_name(std::string_view name);

}  // namespace lathe
