#include "hub/listing.h"

#include "core/json.h"
#include "formats/repository_files.h"

namespace lathe {
namespace {

constexpr int kListingVersion = 1;

std::string text_in(const Json& object, const char* key) {
  return object.contains(key) && object.at(key).is_string() ? object.at(key).get<std::string>() : "";
}

int64_t number_in(const Json& object, const char* key) {
  return object.contains(key) && object.at(key).is_number_integer() ? object.at(key).get<int64_t>() : 0;
}

}  // namespace

bool add_listed_files(const Json& page, Listing& listing) {
  if (!page.is_array()) return false;
  for (const Json& entry : page) {
    if (text_in(entry, "type") != "file") continue;
    const std::string path = text_in(entry, "path");
    if (!stays_inside(path)) return false;
    listing[path] = {number_in(entry, "size"), text_in(entry, "oid"),
                     entry.contains("lfs") ? text_in(entry.at("lfs"), "oid") : "", text_in(entry, "xetHash")};
  }
  return true;
}

Json listing_to_json(const Listing& listing) {
  Json files = Json::object();
  for (const auto& [path, file] : listing) {
    Json entry = {{"size", file.size}, {"blob_id", file.blob_id}};
    if (!file.lfs_sha256.empty()) entry.update({{"lfs_sha256", file.lfs_sha256}, {"lfs_size", file.size}});
    if (!file.xet_hash.empty()) entry["xet_hash"] = file.xet_hash;
    files[path] = std::move(entry);
  }
  return {{"format_version", kListingVersion}, {"files", std::move(files)}};
}

std::optional<Listing> listing_from_json(const Json& stored) {
  if (number_in(stored, "format_version") != kListingVersion || !stored.contains("files") ||
      !stored.at("files").is_object())
    return {};
  Listing listing;
  for (const auto& [path, entry] : stored.at("files").items()) {
    if (!stays_inside(path)) return {};
    listing[path] = {number_in(entry, "size"), text_in(entry, "blob_id"), text_in(entry, "lfs_sha256"),
                     text_in(entry, "xet_hash")};
  }
  return listing;
}

}  // namespace lathe
