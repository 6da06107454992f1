#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/json_fwd.h"
#include "ops/nn/activation.h"

namespace lathe {

// Typed, checked access to a JSON object of settings. Errors name the file and the key. Null counts as
// absent.
class Config {
 public:
  // `json` must outlive this.
  Config(const Json& json, std::string file) : json_(json), file_(std::move(file)) {}
  // Keeps its own copy.
  static Config of(Json json, std::string file);

  const Json& json() const { return json_; }
  const std::string& file() const { return file_; }
  // Adds the keys of the JSON object `defaults` that are absent. A null stays, as in transformers.
  Config with_defaults(std::string_view defaults) const;

  std::vector<std::string> keys() const;
  bool has(const std::string& key) const;
  bool is_null(const std::string& key) const;

  // A whole number of at least 1. Without a fallback the key is required.
  int64_t count(const std::string& key, std::optional<int64_t> fallback = {}) const;
  int64_t index(const std::string& key, int64_t fallback) const;  // at least 0
  int64_t layer_count(const std::string& key, std::optional<int64_t> fallback = {}) const;
  double number(const std::string& key, std::optional<double> fallback = {}) const;  // at least 0
  double positive(const std::string& key, std::optional<double> fallback = {}) const;
  std::vector<double> numbers(const std::string& key) const;         // each at least 0
  float probability(const std::string& key, double fallback) const;  // in [0, 1)
  bool flag(const std::string& key, bool fallback) const;
  std::string text(const std::string& key, const std::string& fallback = {}) const;
  std::vector<std::string> texts(const std::string& key) const;
  std::vector<int32_t> ids(const std::string& key) const;  // one or a list
  Activation activation(const std::string& key, const std::string& fallback) const;
  // An empty object if absent.
  Config section(const std::string& key) const;
  // False, zero and empty values count as not set.
  bool is_set(const std::string& key) const;

  [[noreturn]] void refuse(const std::string& key, const std::string& reason) const;
  // For settings that would change the result.
  void refuse_if_set(std::initializer_list<const char*> keys) const;

 private:
  const Json* find(const std::string& key) const;
  int64_t whole(const std::string& key, std::optional<int64_t> fallback, int64_t least) const;

  const Json& json_;
  std::string file_;
  std::shared_ptr<const Json> owner_;  // of `json_`, or of an object that holds it
};

}  // namespace lathe
