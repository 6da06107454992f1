#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <sstream>
#include <variant>

#include "api/options.h"
#include "checkpoints/model_fields.h"
#include "core/progress.h"
#include "runtime/device_fields.h"
#include "train/jobs/fields.h"

namespace lathe::api {
namespace {

[[noreturn]] void refuse_value(const Field& field, const Option::Value& value) {
  constexpr const char* kWanted[] = {"true or false", "a whole number",   "a number",
                                     "a string",      "one of its words", "a list of strings"};
  fail_input("{} cannot be {}. Give {}.", field.keyword(),
             std::visit([](const auto& given) { return fmt::format("{}", given); }, value),
             kWanted[static_cast<size_t>(field.type)]);
}

template <class T>
void set_number(const Field& field, T number) {
  // Some fields hold 0 for "choose for me". That is outside their range, but a caller may still pass it.
  if (number == 0 && field.text() == "0") return;
  // The shortest text of a double reads back as the same double.
  field.set({fmt::format("{}", in_range(field.keyword(), number, field.range.least, field.range.most))});
}

void set_choice(const Field& field, const std::string& word) {
  if ((word.empty() || word == field.unset_word) && field.text() == field.unset_word) return;
  if (std::find(field.choices.begin(), field.choices.end(), word) == field.choices.end())
    fail_input("{} is \"{}\". Choose one of {}.", field.keyword(), word, fmt::join(field.choices, ", "));
  field.set({word});
}

void set_value(const Field& field, const Option::Value& value) {
  const FieldType type = field.type;
  const bool is_number = type == FieldType::integer || type == FieldType::real;
  if (const auto* flag = std::get_if<bool>(&value);
      flag && (type == FieldType::boolean || !field.bare.empty()))
    return field.set({*flag ? "true" : "false"});
  if (const auto* whole = std::get_if<int64_t>(&value); whole && is_number) return set_number(field, *whole);
  if (const auto* whole = std::get_if<uint64_t>(&value); whole && is_number) return set_number(field, *whole);
  if (const auto* real = std::get_if<double>(&value); real && type == FieldType::real)
    return set_number(field, *real);
  if (const auto* list = std::get_if<std::vector<std::string>>(&value); list && type == FieldType::list)
    return field.set(*list);
  const auto* text = std::get_if<std::string>(&value);
  if (!text || is_number || type == FieldType::boolean) refuse_value(field, value);
  if (type == FieldType::choice) return set_choice(field, *text);
  // An empty path names no file.
  if (type == FieldType::list && field.is_path && text->empty()) return field.set({});
  if (type != FieldType::list || field.style != ListStyle::commas) return field.set({*text});
  std::vector<std::string> items;
  std::istringstream stream(*text);
  for (std::string item; std::getline(stream, item, ',');) items.push_back(item);
  field.set(items);
}

}  // namespace

OptionTable::OptionTable(OptionsOf part) : part_(part) {
  switch (part) {
    case OptionsOf::hardware: add_device_fields(fields_, device); break;
    case OptionsOf::loading: add_model_fields(fields_, model); break;
    case OptionsOf::sampling:
      add_generation_fields(fields_, generation.samples, generation.batch, generation.sampling);
      add_draft_fields(fields_, generation.draft);
      break;
    case OptionsOf::trainer:
    case OptionsOf::finetune: add_finetune_fields(fields_, finetune); break;
    case OptionsOf::pretrain: add_pretrain_fields(fields_, pretrain, shape_); break;
    case OptionsOf::evaluate: add_eval_fields(fields_, evaluation); break;
    case OptionsOf::dpo: add_dpo_fields(fields_, dpo); break;
    case OptionsOf::kto: add_kto_fields(fields_, kto); break;
    case OptionsOf::grpo: add_grpo_fields(fields_, grpo); break;
    case OptionsOf::distill: add_distill_fields(fields_, distill); break;
  }
  // The other calls take the model as an argument.
  if (part != OptionsOf::pretrain) fields_.remove("--model");
}

FinetuneOptions& OptionTable::tuning() {
  switch (part_) {
    case OptionsOf::dpo: return dpo.tuning;
    case OptionsOf::kto: return kto.tuning;
    case OptionsOf::grpo: return grpo.tuning;
    case OptionsOf::distill: return distill.tuning;
    default: return finetune;
  }
}

Field* OptionTable::find(std::string_view name) {
  Field* field = fields_.find(name);
  return field && (part_ != OptionsOf::trainer || field->is_for_trainer) ? field : nullptr;
}

std::vector<const Field*> OptionTable::offered() {
  std::vector<const Field*> all;
  for (const Field& field : fields_) {
    if (find(field.name)) all.push_back(&field);
  }
  return all;
}

std::string OptionTable::advice(const std::string& name) {
  if (fields_.find(name)) return " Only finetune takes it: a Trainer leaves the data and the loop to you.";
  if (part_ != OptionsOf::hardware && OptionTable(OptionsOf::hardware).find(name))
    return " Give it with the device, when the model is loaded or trained.";
  std::vector<std::string> known;
  for (const Field* field : offered()) known.push_back(field->keyword());
  return suggestion(name, known);
}

Field& OptionTable::require(const std::string& name) {
  Field* field = find(name);
  if (!field) fail_input("there is no option {} here.{}", name, advice(name));
  field->given_as = field->name;
  return *field;
}

void OptionTable::set(const Options& typed, const Options& named) {
  for (const Option& option : typed) {
    Field& field = require(option.name);
    const std::string before = field.text();
    set_value(field, option.value);
    if (field.text() != before) field.origin = Origin::direct;
  }
  for (const Option& option : named) {
    Field& field = require(option.name);
    set_value(field, option.value);
    field.origin = Origin::direct;
  }
  // Version 0.1 accepted these with any method, so they get a warning where the command line has an error.
  for (const char* name : {"--lora-rank", "--lora-alpha", "--lora-dropout", "--lora-targets"}) {
    Field* field = fields_.find(name);
    if (!field || field->origin == Origin::unset || field->applies()) continue;
    warn(fmt::format("{} has no effect {}", field->name, field->situation));
    field->origin = Origin::unset;
  }
  fields_.resolve();
}

}  // namespace lathe::api
