#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/json_fwd.h"
#include "formats/gguf_reader.h"
#include "models/config.h"

namespace lathe {

// Typed, checked access to the keys of a GGUF file that start with one prefix. It notes which were read, so
// that a key that nothing understands can be refused.
class GgufSettings {
 public:
  // `contents` must outlive this. `prefix` ends with a dot.
  GgufSettings(const GgufContents& contents, std::string prefix)
      : contents_(contents), prefix_(std::move(prefix)) {}

  const GgufContents& contents() const { return contents_; }

  // Null if there is no such key.
  const GgufValue* find(const std::string& name);
  bool has(const std::string& name) { return find(name) != nullptr; }

  // These are those of Config.
  int64_t count(const std::string& name, std::optional<int64_t> fallback = {});
  int64_t index(const std::string& name, int64_t fallback);
  double number(const std::string& name, std::optional<double> fallback = {});
  double positive(const std::string& name, std::optional<double> fallback = {});
  bool flag(const std::string& name, bool fallback);
  std::string text(const std::string& name, const std::string& fallback = {});
  std::vector<int32_t> ids(const std::string& name);

  // From a list with at least as many items, or from one value for all. Flags become 0 and 1.
  std::vector<int64_t> by_layer(const std::string& name, int64_t layers,
                                std::optional<int64_t> fallback = {});
  // Which layers a list of flags marks, or all but every n-th if the key holds n. `period` is the default n.
  std::vector<bool> layer_pattern(const std::string& name, int64_t layers, int64_t period);

  // For keys that cannot change the result.
  void ignore(std::initializer_list<const char*> names);
  // Refuses any other value. The key may be absent.
  void expect(const std::string& name, const Json& value);
  [[noreturn]] void refuse(const std::string& name, const std::string& reason);
  // Refuses any key that nothing has read, unless it is the number 0, which switches a feature off.
  void refuse_unread();

  bool has_tensor(const std::string& name) const { return contents_.tensors.contains(name); }
  // A vector that stands for settings, such as RoPE's divisors. Its values must be above 0.
  std::vector<double> take_vector(const std::string& name, int64_t size);
  const std::set<std::string>& taken_tensors() const { return taken_; }

 private:
  Config at(const std::string& name);

  const GgufContents& contents_;
  std::string prefix_;
  std::set<std::string> read_, taken_;
};

}  // namespace lathe
