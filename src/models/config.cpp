#include "models/config.h"

#include "core/error.h"
#include "core/json.h"

namespace lathe {
namespace {

// Far above any real size, and small enough that products of two cannot overflow.
constexpr int64_t kLargest = int64_t{1} << 28;

}  // namespace

Config Config::of(Json json, std::string file) {
  const auto owner = std::make_shared<const Json>(std::move(json));
  Config config(*owner, std::move(file));
  config.owner_ = owner;
  return config;
}

Config Config::with_defaults(std::string_view defaults) const {
  Json merged = Json::parse(defaults);
  merged.update(json_);
  return of(std::move(merged), file_);
}

std::vector<std::string> Config::keys() const {
  std::vector<std::string> result;
  for (const auto& entry : json_.items()) result.push_back(entry.key());
  return result;
}

const Json* Config::find(const std::string& key) const {
  const auto found = json_.find(key);
  return found == json_.end() || found->is_null() ? nullptr : &*found;
}

bool Config::has(const std::string& key) const { return find(key) != nullptr; }
bool Config::is_null(const std::string& key) const { return json_.contains(key) && !has(key); }

bool Config::is_set(const std::string& key) const {
  const Json* value = find(key);
  return value && !value->empty() && *value != false && *value != 0 && *value != "";
}

void Config::refuse(const std::string& key, const std::string& reason) const {
  const Json* value = find(key);
  fail_input("{}: \"{}\" is {}: {}", file_, key, value ? to_line(*value).substr(0, 120) : "missing", reason);
}

void Config::refuse_if_set(std::initializer_list<const char*> keys) const {
  for (const char* key : keys) {
    if (is_set(key)) refuse(key, "Lathe does not support this setting, and it changes the result.");
  }
}

int64_t Config::whole(const std::string& key, std::optional<int64_t> fallback, int64_t least) const {
  const Json* value = find(key);
  if (!value && fallback) return *fallback;
  if (!value || !value->is_number_integer() || *value < least || *value > kLargest) {
    refuse(key, fmt::format("expected a whole number from {} to {}.", least, kLargest));
  }
  return value->get<int64_t>();
}

int64_t Config::count(const std::string& key, std::optional<int64_t> fallback) const {
  return whole(key, fallback, 1);
}
int64_t Config::index(const std::string& key, int64_t fallback) const { return whole(key, fallback, 0); }

int64_t Config::layer_count(const std::string& key, std::optional<int64_t> fallback) const {
  // Building the graph takes memory for each layer before any weight has been checked.
  if (count(key, fallback) > 4096) refuse(key, "Lathe supports up to 4096 layers.");
  return count(key, fallback);
}

double Config::number(const std::string& key, std::optional<double> fallback) const {
  const Json* value = find(key);
  if (!value && fallback) return *fallback;
  if (!value || !value->is_number() || *value < 0) refuse(key, "expected a number that is not negative.");
  return value->get<double>();
}

double Config::positive(const std::string& key, std::optional<double> fallback) const {
  const double value = number(key, fallback);
  if (value == 0) refuse(key, "expected a number above 0.");
  return value;
}

std::vector<double> Config::numbers(const std::string& key) const {
  std::vector<double> result;
  if (!has(key)) return result;
  for (const Json& item : *find(key)) {
    if (!item.is_number() || item < 0) refuse(key, "expected a list of numbers that are not negative.");
    result.push_back(item.get<double>());
  }
  return result;
}

float Config::probability(const std::string& key, double fallback) const {
  const auto value = static_cast<float>(number(key, fallback));
  if (value >= 1) refuse(key, "expected a probability below 1.");
  return value;
}

bool Config::flag(const std::string& key, bool fallback) const {
  const Json* value = find(key);
  if (value && !value->is_boolean()) refuse(key, "expected true or false.");
  return value ? value->get<bool>() : fallback;
}

std::string Config::text(const std::string& key, const std::string& fallback) const {
  const Json* value = find(key);
  if (value && !value->is_string()) refuse(key, "expected a string.");
  return value ? value->get<std::string>() : fallback;
}

std::vector<std::string> Config::texts(const std::string& key) const {
  std::vector<std::string> result;
  if (!has(key)) return result;
  for (const Json& item : *find(key)) {
    if (!item.is_string()) refuse(key, "expected a list of strings.");
    result.push_back(item.get<std::string>());
  }
  return result;
}

std::vector<int32_t> Config::ids(const std::string& key) const {
  std::vector<int32_t> result;
  if (!has(key)) return result;
  for (const Json& item : *find(key)) {
    if (!item.is_number_integer() || item > kLargest) refuse(key, "expected a token id or a list of them.");
    if (item >= 0) result.push_back(item.get<int32_t>());
  }
  return result;
}

Activation Config::activation(const std::string& key, const std::string& fallback) const {
  const std::string name = text(key, fallback);
  if (name == "silu" || name == "swish") return Activation::silu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast") return Activation::gelu_tanh;
  if (name == "gelu") return Activation::gelu;
  if (name == "relu") return Activation::relu;
  refuse(key, "Lathe supports silu, gelu, gelu_new, gelu_pytorch_tanh and relu.");
}

Config Config::section(const std::string& key) const {
  static const Json kEmpty = Json::object();
  const Json* value = find(key);
  if (value && !value->is_object()) refuse(key, "expected an object.");
  Config inner(value ? *value : kEmpty, file_ + ": " + key);
  inner.owner_ = owner_;
  return inner;
}

}  // namespace lathe
