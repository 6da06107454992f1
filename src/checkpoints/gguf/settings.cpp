#include "checkpoints/gguf/settings.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/json.h"

namespace lathe {

const GgufValue* GgufSettings::find(const std::string& name) {
  read_.insert(name);
  const auto found = contents_.metadata.find(prefix_ + name);
  return found == contents_.metadata.end() ? nullptr : &found->second;
}

Config GgufSettings::at(const std::string& name) {
  Json one = Json::object();
  if (const GgufValue* value = find(name)) one[prefix_ + name] = value->to_json();
  return Config::of(std::move(one), contents_.path.string());
}

int64_t GgufSettings::count(const std::string& name, std::optional<int64_t> fallback) {
  return at(name).count(prefix_ + name, fallback);
}
int64_t GgufSettings::index(const std::string& name, int64_t fallback) {
  return at(name).index(prefix_ + name, fallback);
}
double GgufSettings::number(const std::string& name, std::optional<double> fallback) {
  return at(name).number(prefix_ + name, fallback);
}
double GgufSettings::positive(const std::string& name, std::optional<double> fallback) {
  return at(name).positive(prefix_ + name, fallback);
}
bool GgufSettings::flag(const std::string& name, bool fallback) {
  return at(name).flag(prefix_ + name, fallback);
}
std::string GgufSettings::text(const std::string& name, const std::string& fallback) {
  return at(name).text(prefix_ + name, fallback);
}
std::vector<int32_t> GgufSettings::ids(const std::string& name) { return at(name).ids(prefix_ + name); }

std::vector<int64_t> GgufSettings::by_layer(const std::string& name, int64_t layers,
                                            std::optional<int64_t> fallback) {
  const GgufValue* value = find(name);
  if (!value && !fallback) refuse(name, "expected a whole number, or one for each layer.");
  const std::optional<std::vector<double>> list = value ? value->numbers() : std::nullopt;
  std::vector<int64_t> values(layers, list ? 0 : index(name, fallback.value_or(0)));
  for (int64_t i = 0; list && i < layers; ++i) {
    const double item = i < std::ssize(*list) ? (*list)[i] : -1;
    if (item != std::floor(item) || item < 0 || item > 1 << 28)
      refuse(name, "expected a whole number for each layer.");
    values[i] = static_cast<int64_t>(item);
  }
  return values;
}

std::vector<bool> GgufSettings::layer_pattern(const std::string& name, int64_t layers, int64_t period) {
  const bool is_listed = has(name) && find(name)->numbers();
  const std::vector<int64_t> values = by_layer(name, layers, period);
  std::vector<bool> marked(layers);
  for (int64_t i = 0; i < layers; ++i)
    marked[i] = is_listed ? values[i] != 0 : values[i] == 0 || (i + 1) % values[i] != 0;
  return marked;
}

void GgufSettings::ignore(std::initializer_list<const char*> names) {
  read_.insert(names.begin(), names.end());
}

void GgufSettings::expect(const std::string& name, const Json& value) {
  if (has(name) && find(name)->to_json() != value)
    refuse(name, fmt::format("Lathe supports only {} in this model.", to_line(value)));
}

void GgufSettings::refuse(const std::string& name, const std::string& reason) {
  at(name).refuse(prefix_ + name, reason);
}

void GgufSettings::refuse_unread() {
  for (const auto& [key, value] : contents_.metadata) {
    if (!key.starts_with(prefix_)) continue;
    const std::string name = key.substr(prefix_.size());
    if (!read_.contains(name) && value.to_json() != 0)
      refuse(name, "Lathe does not support this setting, and it may change the result.");
  }
}

std::vector<double> GgufSettings::take_vector(const std::string& name, int64_t size) {
  const auto found = contents_.tensors.find(name);
  const bool fits = found != contents_.tensors.end() && found->second.dtype == DType::f32 &&
                    found->second.shape == std::vector{size};
  std::vector<float> values(fits ? size : 0);
  if (fits) found->second.read(0, size, values.data(), DType::f32);
  if (!fits || !std::ranges::all_of(values, [](float value) { return value > 0 && std::isfinite(value); })) {
    fail_input("{}: expected {} numbers above 0 in the F32 tensor {}. Convert the model again.",
               contents_.path.string(), size, name);
  }
  taken_.insert(name);
  return {values.begin(), values.end()};
}

}  // namespace lathe
