// The flags that hold one text, path or number.
#include <fmt/format.h>

#include "cli/flags/flags.h"

namespace lathe::cli {
namespace {

template <class T>
std::string shown(T value) {
  return value == 0 ? "" : fmt::format("{}", value);
}

}  // namespace

void Flags::add(const std::string& name, std::string& value, const std::string& help) {
  add_value(name, "TEXT", value, help, [&value](const std::string& text) { value = text; });
}

void Flags::add(const std::string& name, std::optional<std::string>& value, const std::string& help) {
  add_value(name, "TEXT", "", help, [&value](const std::string& text) { value = text; });
}

void Flags::add(const std::string& name, Path& value, const std::string& help) {
  add_value(name, "PATH", value.string(), help, [&value](const std::string& text) { value = text; });
}

void Flags::add(const std::string& name, uint64_t& value, const std::string& help) {
  add_value(name, "N", "", help,
            [&value, name](const std::string& text) { value = parse_unsigned(name, text); });
}

void Flags::add(const std::string& name, int64_t& value, Range range, const std::string& help) {
  add_value(name, "N", shown(value), help,
            [=, &value](const std::string& text) { value = parse_whole(name, text, range); });
}

void Flags::add(const std::string& name, double& value, Range range, const std::string& help) {
  add_value(name, "X", shown(value), help,
            [=, &value](const std::string& text) { value = parse_real(name, text, range); });
}

void Flags::add(const std::string& name, std::optional<int64_t>& value, Range range,
                const std::string& help) {
  add_value(name, "N", "", help,
            [=, &value](const std::string& text) { value = parse_whole(name, text, range); });
}

void Flags::add(const std::string& name, std::optional<double>& value, Range range, const std::string& help) {
  add_value(name, "X", "", help,
            [=, &value](const std::string& text) { value = parse_real(name, text, range); });
}

}  // namespace lathe::cli
