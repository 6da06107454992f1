#include <random>

#include "core/error.h"
#include "core/json.h"
#include "fuzz/target.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

namespace lathe::fuzz {
namespace {

const Json& edge_values() {
  static const Json values = Json::parse(R"([null, true, false, "", [], {}, 0, 1, 2, 3, 8, -1, 255, 256, 4095,
    65536, 16777216, 2147483647, 2147483648, -2147483649, 4294967296, 4611686018427387904, 9223372036854775807,
    -9223372036854775808, 18446744073709551615, 0.5, 1e-320, 1e39, -1e308, " ", "\u0000", "../x"])");
  return values;
}

void collect(Json& value, std::vector<Json*>& values) {
  values.push_back(&value);
  if (!value.is_structured()) return;
  for (Json& inner : value) collect(inner, values);
}

std::string mutated(std::string text) {
  mutate_bytes(text);
  return text;
}

// Removes, repeats or renames one entry.
void mutate_entries(Json& value, std::minstd_rand& random) {
  const auto entry = std::next(value.begin(), static_cast<int64_t>(random() % value.size()));
  const Json copy = *entry;
  const std::string key = value.is_object() ? mutated(entry.key()) : "";
  const auto choice = random() % 3;
  if (choice > 0) value.erase(entry);
  if (choice > 1) return;
  if (value.is_object()) {
    value[key] = copy;
  } else {
    value.insert(value.begin() + static_cast<int64_t>(random() % (value.size() + 1)), copy);
  }
}

}  // namespace

void mutate_bytes(std::string& bytes) {
  const size_t size = bytes.size();
  bytes.resize(size + 64);
  bytes.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(bytes.data()), size, bytes.size()));
}

bool mutate_json(std::string& text, unsigned seed) {
  if (!text.starts_with("{\"") && !text.starts_with('[')) return false;
  Json root;
  try {
    root = parse_json(text, "");
  } catch (const InputError&) {
    return false;
  }
  std::minstd_rand random(seed);
  std::vector<Json*> values;
  collect(root, values);
  Json& value = *values[random() % values.size()];
  const auto choice = random() % 4;
  if (choice == 0) {
    value = Json(*values[random() % values.size()]);
  } else if (choice > 1 && value.is_string()) {
    value = mutated(value.get<std::string>());
  } else if (choice > 1 && value.is_number_integer()) {
    value = static_cast<int64_t>(value.get<uint64_t>() + random() % 9 - 4);
  } else if (choice > 1 && value.is_structured() && !value.empty()) {
    mutate_entries(value, random);
  } else {
    value = edge_values()[random() % edge_values().size()];
  }
  text = to_line(root);
  return true;
}

}  // namespace lathe::fuzz
