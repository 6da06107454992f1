#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/json_fwd.h"
#include "formats/stored_tensor.h"

// Reads GGUF, versions 2 and 3. Nothing is copied: values and tensors are views of the mapped files.
namespace lathe {

// docs/limits.md lists these. Real files have under 100 keys, 2,000 tensors and 16 MB of header.
inline constexpr int64_t kMaxGgufKeys = 65'536, kMaxGgufTensors = 65'536, kMaxGgufParts = 1'024,
                         kMaxGgufList = 4'194'304, kMaxGgufHeader = 256 << 20;

// A value of the metadata, whose lengths have been checked.
struct GgufValue {
  uint32_t type = 0;       // as the file numbers it
  std::string_view bytes;  // all that follows the type

  // These are empty for any other type. Flags count as numbers.
  std::optional<std::vector<std::string_view>> texts() const;
  std::optional<std::vector<double>> numbers() const;
  // A list of more than 65,536 items, and a number that is not finite, become a text that says so.
  Json to_json() const;
};

struct GgufContents {
  Path path;  // of the first part
  std::map<std::string, GgufValue> metadata;
  // Shapes have the outermost axis first. A type that Lathe does not read has only its `dtype_name`.
  std::map<std::string, StoredTensor> tensors;
  std::shared_ptr<const MappedFile> file;  // holds the metadata
};

// By its first bytes or, so that a damaged one gets the right message, by its extension.
bool is_gguf_file(const Path& path);

// Reads one file. Throws InputError for any damage to its structure.
GgufContents read_gguf_part(const Path& path);
// Reads a file, or all the parts of a split one. `path` may be any of them.
GgufContents read_gguf(const Path& path);

// For NAME-00002-of-00003.gguf, the names of all three parts. Otherwise `name` alone.
std::vector<std::string> gguf_part_names(const std::string& name);

}  // namespace lathe
