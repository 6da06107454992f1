#include "keywords.h"

#include <fmt/format.h>

#include <filesystem>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "arguments.h"

namespace lathe::python {
namespace {

template <class T>
std::optional<api::Option::Value> cast_to(nb::handle value) {
  T result{};
  if (!nb::try_cast(value, result)) return {};
  return api::Option::Value(result);
}

std::optional<std::string> text_for(const Field& field, nb::handle value) {
  if (std::filesystem::path path; field.is_path && nb::try_cast(value, path)) return path.string();
  if (std::string text; nb::try_cast(value, text)) return text;
  return {};
}

std::optional<api::Option::Value> list_for(const Field& field, nb::handle value) {
  std::vector<nb::object> items;
  if (!nb::try_cast(value, items)) return {};
  std::vector<std::string> words;
  for (const nb::object& item : items) {
    std::optional<std::string> word = text_for(field, item);
    // Such as the weights of pretrain's data, and the sizes of batch_ramp.
    if (!word && field.style == ListStyle::spaces && PyNumber_Check(item.ptr())) word = nb::str(item).c_str();
    if (!word) return {};
    words.push_back(*word);
  }
  return words;
}

// A schema becomes JSON text, and biases become a list of ID=BIAS.
std::optional<api::Option::Value> mapping_for(const Field& field, nb::handle value) {
  const auto mapping = nb::cast<nb::dict>(nb::module_::import_("builtins").attr("dict")(value));
  if (field.value_name == "SCHEMA")
    return nb::cast<std::string>(nb::module_::import_("json").attr("dumps")(mapping));
  if (field.value_name != "ID=BIAS") return {};
  std::vector<std::string> words;
  for (const auto [id, bias] : mapping)
    words.push_back(fmt::format("{}={}", nb::str(id).c_str(), nb::str(bias).c_str()));
  return words;
}

// Nothing if the field cannot take a value of that type.
std::optional<api::Option::Value> value_for(const Field& field, nb::handle value) {
  if (field.type == FieldType::boolean || (!field.bare.empty() && nb::isinstance<nb::bool_>(value)))
    return cast_to<bool>(value);
  if (std::holds_alternative<uint64_t*>(field.variable)) return cast_to<uint64_t>(value);
  if (field.type == FieldType::integer) return cast_to<int64_t>(value);
  if (field.type == FieldType::real) return cast_to<double>(value);
  if (const std::optional<std::string> text = text_for(field, value)) return *text;
  if (nb::isinstance(value, nb::module_::import_("collections.abc").attr("Mapping")))
    return mapping_for(field, value);
  return field.type == FieldType::list ? list_for(field, value) : std::nullopt;
}

// For scripts/python_types.py.
nb::dict describe_options() {
  using api::OptionsOf;
  nb::dict parts;
  for (const auto& [name, part] : {std::pair{"Hardware", OptionsOf::hardware},
                                   {"Loading", OptionsOf::loading},
                                   {"Sampling", OptionsOf::sampling},
                                   {"Training", OptionsOf::trainer},
                                   {"Finetuning", OptionsOf::finetune},
                                   {"Pretraining", OptionsOf::pretrain},
                                   {"Evaluation", OptionsOf::evaluate},
                                   {"Dpo", OptionsOf::dpo},
                                   {"Kto", OptionsOf::kto},
                                   {"Grpo", OptionsOf::grpo},
                                   {"Distillation", OptionsOf::distill}}) {
    api::OptionTable table(part);
    nb::list rows;
    for (const Field* field : table.offered()) {
      std::vector<std::string> choices = field->choices;
      if (!choices.empty() && field->unset_word != Field().unset_word) choices.push_back(field->unset_word);
      rows.append(nb::make_tuple(field->keyword(), field->value_name, choices, field->type == FieldType::list,
                                 field->is_path, field->help));
    }
    parts[name] = rows;
  }
  return parts;
}

const Bindings kKeywords([](nb::module_& module) { module.def("describe_options", describe_options); });

}  // namespace

api::Options read_keywords(const nb::dict& given, api::OptionsOf part, api::Hardware* hardware) {
  api::OptionTable own(part), device(api::OptionsOf::hardware);
  api::Options options;
  for (const auto [key, value] : given) {
    const auto name = nb::cast<std::string>(key);
    const Field* of_device = hardware ? device.find(name) : nullptr;
    const Field* field = of_device ? of_device : own.find(name);
    if (!field) {
      std::string advice = own.advice(name);
      if (advice.empty() && hardware) advice = device.advice(name);
      throw nb::type_error(fmt::format("unexpected keyword argument '{}'.{}", name, advice).c_str());
    }
    if (value.is_none()) continue;
    const std::optional<api::Option::Value> converted = value_for(*field, value);
    if (!converted) refuse_type(name + " cannot be", value);
    (of_device ? hardware->options : options).emplace_back(name, *converted);
  }
  return options;
}

}  // namespace lathe::python
