#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "core/json_fwd.h"

namespace lathe {

struct ListedFile {
  int64_t size = 0;
  std::string blob_id;     // of the git object
  std::string lfs_sha256;  // empty unless git holds only a pointer to the file
  std::string xet_hash;    // kept for huggingface_hub

  const std::string& etag() const { return lfs_sha256.empty() ? blob_id : lfs_sha256; }
};

// Every file of one commit, by path. No path leaves the folder that it is joined to.
using Listing = std::map<std::string, ListedFile>;

// Adds the files in one page of the hub's /tree route. False if `page` is something else.
bool add_listed_files(const Json& page, Listing& listing);

// As huggingface_hub stores a listing, in trees/COMMIT.json.
Json listing_to_json(const Listing& listing);
std::optional<Listing> listing_from_json(const Json& stored);

}  // namespace lathe
