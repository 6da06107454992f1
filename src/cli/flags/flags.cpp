#include "cli/flags/flags.h"

#include <fmt/format.h>
#include <CLI/CLI.hpp>

#include <map>
#include <set>

#include "cli/flags/config_file.h"
#include "cli/flags/flag_list.h"
#include "core/error.h"
#include "core/progress.h"

namespace lathe::cli {
namespace {

// CLI11's own way to hide a flag also drops its name from errors, so it is used only to print the help.
constexpr const char* kUnlisted = "Unlisted";

// "1" and "1.0" agree.
bool agree(const std::string& a, const std::string& b) {
  char *a_end = nullptr, *b_end = nullptr;
  const bool equal = std::strtod(a.c_str(), &a_end) == std::strtod(b.c_str(), &b_end);
  return a == b || (equal && *a_end == 0 && *b_end == 0);
}

// Empty words separate the occurrences of a list.
std::vector<std::string> last_occurrence(const CLI::results_t& results) {
  return {std::find(results.rbegin(), results.rend(), "").base(), results.end()};
}

std::string help_of(const Field& field) {
  const std::string value = field.text();
  const bool shows_default = field.type != FieldType::boolean && field.type != FieldType::choice &&
                             field.type != FieldType::list && !value.empty() && value != "0" &&
                             value != field.unset_word;
  return field.help + (shows_default ? " (default: " + value + ")" : "") +
         (field.is_required ? " (required)" : "");
}

CLI::Option* declare_switch(CLI::App& app, const Field& field) {
  bool& value = *std::get<bool*>(field.variable);
  const std::string help = help_of(field);
  if (!field.is_negated) return app.add_flag(field.name, value, help);
  return app.add_flag_callback(
      field.name, [&value] { value = false; }, help);
}

CLI::Option* declare_value(CLI::App& app, const Field& field) {
  const bool is_list = field.type == FieldType::list,
             last_counts = is_list && field.style == ListStyle::spaces;
  const auto take = [&field, last_counts](const CLI::results_t& results) {
    const std::vector<std::string> words = last_counts ? last_occurrence(results) : results;
    if (std::ssize(words) + std::count(results.begin(), results.end(), "") < std::ssize(results))
      warn(fmt::format("only the last {0} counts. To use several, list them after one {0}.", field.name));
    field.set(words);
    return true;
  };
  CLI::Option* option =
      app.add_option(field.name, CLI::callback_t(take), help_of(field))
          ->type_name(field.value_name)
          ->multi_option_policy(is_list ? CLI::MultiOptionPolicy::TakeAll : CLI::MultiOptionPolicy::TakeLast);
  if (!field.bare.empty()) option->expected(0, 1);
  if (is_list && field.style != ListStyle::repeated) option->expected(1, -1)->allow_extra_args();
  if (is_list && field.style == ListStyle::commas) option->delimiter(',');
  if (last_counts) option->inject_separator();
  return option;
}

}  // namespace

struct Flags::State {
  CLI::App app;
  std::string config;
  std::vector<std::pair<Field*, CLI::Option*>> declared;
  std::set<const CLI::Option*> from_config;
  std::map<std::string, std::string> sources;  // of the flags that forward() has set

  State(const std::string& summary, const std::string& name) : app(summary, name) {}

  void declare(Field& field) {
    CLI::Option* option =
        field.type == FieldType::boolean ? declare_switch(app, field) : declare_value(app, field);
    declared.emplace_back(&field, option->group(field.group.empty() ? kUnlisted : field.group));
  }

  std::vector<std::string> choices_of(const CLI::Option* option) const {
    for (const auto& [field, own] : declared) {
      if (own == option) return field->choices;
    }
    return {};
  }

  std::string source_of(const std::string& name) const {
    return sources.contains(name) ? sources.at(name) : name;
  }

  // 0 for a place in a file, 1 for --config, and from 2 up along the command line.
  int64_t precedence(const std::string& source) {
    const CLI::Option* option = source.starts_with('-') ? app.get_option_no_throw(source) : nullptr;
    if (!option) return 0;
    const std::vector<CLI::Option*>& order = app.parse_order();
    return 1 + (order.rend() - std::find(order.rbegin(), order.rend(), option));
  }

  [[noreturn]] void refuse_unknown(const std::string& place, const std::string& flag) {
    std::vector<std::string> known;
    for (const CLI::Option* option : app.get_options()) known.push_back(option->get_name());
    fail_input("{}unknown {} {}.{} See '{} --help'.", place, flag.starts_with('-') ? "flag" : "argument",
               flag, suggestion(flag, known), app.get_name());
  }

  void parse(std::vector<std::string> arguments) {
    std::reverse(arguments.begin(), arguments.end());
    app.parse(arguments);
    for (const std::string& extra : app.remaining()) refuse_unknown("", extra.substr(0, extra.find('=')));
  }

  // Flags win, so only settings that the command line left alone are taken.
  void apply_config() {
    for (const ConfigEntry& entry : read_config_file(config)) {
      const std::string& key = entry.key;
      const std::string name = key.starts_with('-') ? key : (key.size() == 1 ? "-" : "--") + key;
      CLI::Option* option = app.get_option_no_throw(name);
      if (!option) option = app.get_option_no_throw(key);
      if (!option || name == "--config" || name == "--help") refuse_unknown(entry.place, name);
      if (from_config.contains(option)) fail_input("{}{} is set twice. Keep one.", entry.place, key);
      if (option->count() > 0) continue;
      from_config.insert(option);
      apply_entry(*option, entry);
    }
  }

  static void apply_entry(CLI::Option& option, const ConfigEntry& entry) {
    if (!entry.words) fail_input("{}{} needs a value.", entry.place, option.get_name());
    if (entry.is_list && option.get_multi_option_policy() != CLI::MultiOptionPolicy::TakeAll) {
      fail_input("{}{} takes one value, not a list. Put it in quotes if it is text.", entry.place,
                 option.get_name());
    }
    try {
      option.add_result(*entry.words)->run_callback();
    } catch (const std::runtime_error& error) {
      fail_input("{}{}", entry.place, error.what());
    }
  }

  FlagList list() {
    FlagList list;
    for (const CLI::Option* option : app.get_options()) {
      const FlagList::Entry entry{.help = option->get_description(),
                                  .type = option->get_items_expected_max() > 0 ? option->get_type_name() : "",
                                  .choices = choices_of(option)};
      if (option->get_positional()) list.positional = entry;
      if (option->get_group() == kUnlisted) continue;
      for (const std::string& name : option->get_lnames()) list.named["--" + name] = entry;
      for (const std::string& name : option->get_snames()) list.named["-" + name] = entry;
    }
    return list;
  }
};

Flags::Flags(const std::string& command, const std::string& summary, const std::string& example)
    : command_(command), state_(std::make_unique<State>(summary, "lathe " + command)) {
  state_->app.allow_extras()->footer("Example:\n  " + example);
  state_->app.get_formatter()->column_width(36);
  add("--config", state_->config, "YAML file of settings named like the flags; flags win");
}

Flags::~Flags() = default;

bool Flags::given(const std::string& name) const { return state_->app.count(name) > 0; }

bool Flags::typed(const std::string& name) const {
  return given(name) && !state_->from_config.contains(state_->app.get_option(name));
}

void Flags::only_if(bool apply, std::initializer_list<const char*> names,
                    const std::string& situation) const {
  for (const char* name : names) {
    if (!apply && typed(name)) fail_input("{} has no effect {}. Leave it out.", name, situation);
  }
}

void Flags::forward(const std::string& source, const std::string& name,
                    const std::vector<std::string>& words) {
  CLI::Option* option = state_->app.get_option(name);
  const int64_t precedence = state_->precedence(source);
  if (given(name)) {
    const std::string rival = state_->source_of(name);
    const int64_t other = state_->precedence(rival);
    const std::vector<std::string> held = last_occurrence(option->reduced_results());
    if (!std::equal(words.begin(), words.end(), held.begin(), held.end(), agree)) {
      if (precedence == other) fail_input("{} and {} disagree. Keep one.", rival, source);
      warn(fmt::format("{} overrides {}", precedence > other ? source : rival,
                       precedence > other ? rival : source));
    }
    if (precedence < other) return;
  }
  state_->sources[name] = source;
  state_->from_config.erase(option);
  if (precedence < 2) state_->from_config.insert(option);
  try {
    option->clear();
    option->add_result(words)->run_callback();
  } catch (const InputError& error) {
    const std::string_view message = error.what();
    fail_input("{}{}", message.starts_with(name) ? source : source + ": ",
               message.substr(message.starts_with(name) ? name.size() : 0));
  }
}

void Flags::fall_back(const std::string& name, const std::string& word) {
  if (given(name)) return;
  CLI::Option* option = state_->app.get_option(name);
  option->add_result(word)->run_callback();
  option->clear();
}

bool Flags::parse(std::vector<std::string> arguments) {
  for (Field& field : *this) {
    if (!field.is_internal) state_->declare(field);
  }
  if (!arguments.empty() && arguments.back() == FlagList::kRequest) throw state_->list();
  try {
    state_->parse(std::move(arguments));
  } catch (const CLI::CallForHelp&) {
    for (CLI::Option* option : state_->app.get_options()) {
      if (option->get_group() == kUnlisted) option->group("");
    }
    fmt::print("{}", state_->app.help());
    return false;
  } catch (const CLI::ParseError& error) {
    fail_input("{}. See '{} --help'.", error.what(), state_->app.get_name());
  }
  if (!state_->config.empty()) state_->apply_config();
  for (const auto& [field, option] : state_->declared) {
    if (field->is_required && option->count() == 0)
      fail_input("{} is required. See '{} --help'.", option->get_name(), state_->app.get_name());
  }
  return true;
}

void Flags::finish() {
  for (const auto& [field, option] : state_->declared) {
    if (option->count() == 0) continue;
    field->origin = state_->from_config.contains(option) ? Origin::config_file : Origin::direct;
    field->given_as = state_->source_of(option->get_name());
  }
  resolve();
}

}  // namespace lathe::cli
