#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/os/files.h"

namespace lathe::fuzz {

// An input has several parts, such as a header and its data, so that each can change length on its own.
using Parts = std::vector<std::string>;

struct Target {
  std::string_view name;
  // Gets at least three parts. Any exception but InputError is a finding.
  void (*run)(const Parts& parts);
  std::vector<Parts> (*seeds)();
};

extern const Target kSafetensors, kPickle, kIndexes, kPrograms, kCheckpoints, kTokenizers, kTemplates, kRows,
    kDatasetCards, kGguf, kAnswers, kSchemas;

// Writes into a folder that is emptied before each input.
Path scratch_file(const Path& name, std::string_view bytes);

// A finding unless `holds`.
void require(bool holds, const char* claim);

// Changes one value somewhere in a JSON text. False if `text` is not an object or an array.
bool mutate_json(std::string& text, unsigned seed);
// With libFuzzer's own mutations.
void mutate_bytes(std::string& bytes);

}  // namespace lathe::fuzz
