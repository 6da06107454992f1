#include "core/options/fields.h"

#include <algorithm>

#include "core/error.h"

namespace lathe {

Field& Fields::append(const std::string& name, Field::Variable variable, FieldType type,
                      const std::string& value_name, const std::string& help, Range range) {
  Field& field = fields_.emplace_back();
  field.name = name;
  field.variable = std::move(variable);
  field.type = type;
  field.value_name = value_name;
  field.help = help;
  field.group = group_;
  field.range = range;
  return field;
}

Field& Fields::add(const std::string& name, bool& value, const std::string& help) {
  return append(name, &value, FieldType::boolean, "", help);
}

Field& Fields::add_negated(const std::string& name, bool& value, const std::string& help) {
  Field& field = add(name, value, help);
  field.is_negated = true;
  return field;
}

Field& Fields::add(const std::string& name, std::string& value, const std::string& help) {
  return append(name, &value, FieldType::text, "TEXT", help);
}

Field& Fields::add(const std::string& name, std::optional<std::string>& value, const std::string& help) {
  return append(name, &value, FieldType::text, "TEXT", help);
}

Field& Fields::add(const std::string& name, std::filesystem::path& value, const std::string& help) {
  return append(name, &value, FieldType::text, "PATH", help).path_like();
}

Field& Fields::add(const std::string& name, uint64_t& value, const std::string& help) {
  return append(name, &value, FieldType::integer, "N", help, {0, 0x1p64});
}

Field& Fields::add(const std::string& name, int& value, Range range, const std::string& help) {
  return append(name, &value, FieldType::integer, "N", help, range);
}

Field& Fields::add(const std::string& name, int64_t& value, Range range, const std::string& help) {
  return append(name, &value, FieldType::integer, "N", help, range);
}

Field& Fields::add(const std::string& name, double& value, Range range, const std::string& help) {
  return append(name, &value, FieldType::real, "X", help, range);
}

Field& Fields::add(const std::string& name, std::optional<int64_t>& value, Range range,
                   const std::string& help) {
  return append(name, &value, FieldType::integer, "N", help, range);
}

Field& Fields::add(const std::string& name, std::optional<double>& value, Range range,
                   const std::string& help) {
  return append(name, &value, FieldType::real, "X", help, range);
}

Field& Fields::add(const std::string& name, std::vector<std::string>& values, const std::string& help) {
  Field& field = add_list(name, &values, "TEXT", help);
  field.style = ListStyle::repeated;
  return field;
}

Field& Fields::add_words(const std::string& name, std::vector<std::string>& values, const std::string& help) {
  Field& field = add_list(name, &values, "TEXT", help);
  field.style = ListStyle::commas;
  return field;
}

Field& Fields::add(const std::string& name, std::vector<std::filesystem::path>& paths,
                   const std::string& help) {
  const auto set = [&paths](const std::vector<std::string>& words) {
    paths.assign(words.begin(), words.end());
  };
  const auto text = [&paths] {
    std::string joined;
    for (const std::filesystem::path& path : paths) joined += (joined.empty() ? "" : " ") + path.string();
    return joined;
  };
  return add_list(name, Field::Custom{set, text}, "PATH", help).path_like();
}

Field& Fields::add_list(const std::string& name, Field::Variable values, const std::string& value_name,
                        const std::string& help) {
  return append(name, std::move(values), FieldType::list, value_name, help);
}

Field& Fields::add_choice(const std::string& name, const std::vector<std::string>& words,
                          const std::string& help, const std::string& bare,
                          const std::function<void(size_t)>& choose,
                          const std::function<bool(size_t)>& is_chosen) {
  Field::Custom variable;
  variable.set = [words, choose](const std::vector<std::string>& given) {
    choose(std::find(words.begin(), words.end(), given.back()) - words.begin());
  };
  if (is_chosen) {
    variable.text = [words, is_chosen]() -> std::optional<std::string> {
      for (size_t index = 0; index < words.size(); ++index) {
        if (is_chosen(index)) return words[index];
      }
      return {};
    };
  }
  std::string list;
  for (const std::string& word : words) list += (list.empty() ? "" : "|") + word;
  Field& field =
      append(name, std::move(variable), FieldType::choice, bare.empty() ? list : "[" + list + "]", help);
  field.choices = words;
  field.bare = bare;
  return field;
}

void Fields::remove(std::string_view name) {
  std::erase_if(fields_, [&](const Field& field) { return field.name == name; });
}

Field* Fields::find(std::string_view name) {
  const auto bare = [](std::string_view word) {
    return word.substr(std::min(word.find_first_not_of('-'), word.size()));
  };
  const std::string_view wanted = bare(name);
  for (Field& field : fields_) {
    const std::string_view known = bare(field.name);
    const bool same = std::equal(wanted.begin(), wanted.end(), known.begin(), known.end(),
                                 [](char a, char b) { return a == b || (a == '_' && b == '-'); });
    if (same && !field.is_internal) return &field;
  }
  return nullptr;
}

void Fields::resolve() {
  for (const Field& field : fields_) {
    if (field.origin != Origin::direct) continue;
    // A config file may serve other runs too, so its options are allowed to have no effect.
    if (field.applies && !field.applies())
      fail_input("{} has no effect {}. Leave it out.", field.name, field.situation);
    for (const Field& other : fields_) {
      if (!field.quantity.empty() && other.quantity == field.quantity && other.origin != Origin::direct)
        other.reset();
    }
  }
  for (const std::function<void()>& check : checks_) check();
}

void Fields::refuse_several_units() const {
  std::vector<const Field*> set;
  for (const Field& field : fields_) {
    if (field.quantity.empty() || field.text() == field.unset_word) continue;
    for (const Field* earlier : set) {
      if (earlier->quantity == field.quantity)
        fail_input("{} and {} both set the {}. Give one of them.", earlier->name, field.name, field.quantity);
    }
    set.push_back(&field);
  }
}

Settings Fields::settings() const {
  Settings settings;
  for (const Field& field : fields_) {
    if (field.on_resume != Resume::may_change)
      settings.push_back(
          {field.name, field.stored_text ? field.stored_text() : field.text(), field.on_resume});
  }
  return settings;
}

}  // namespace lathe
