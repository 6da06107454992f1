#include "text/schema/validator.h"

#include <algorithm>
#include <cmath>

#include "core/ascii.h"
#include "text/schema/document.h"
#include "text/schema/keywords.h"

namespace lathe {
namespace schema {
namespace {

constexpr int64_t kStepsForSchema = 10, kStepsForPattern = 200;

bool within_counts(const Json& schema, const char* least, const char* most, size_t count) {
  const Json *low = keyword(schema, least), *high = keyword(schema, most);
  const auto number = static_cast<double>(count);
  return (!low || number >= low->get<double>()) && (!high || number <= high->get<double>());
}

bool number_holds(const Json& schema, const Json& value) {
  const long double number = exact_number(value);
  const auto bound = [&](const char* name, long double none) {
    const Json* given = keyword(schema, name);
    return given ? exact_number(*given) : none;
  };
  if (const Json* unit = keyword(schema, "multipleOf")) {
    // 0.07 is a multiple of 0.01 as it is written, though not in binary.
    const long double step = exact_number(*unit);
    const long double tolerance = type_of_value(*unit) == kInteger ? 0 : std::abs(number) * 0x1p-51L;
    if (std::abs(std::remainder(number, step)) > tolerance) return false;
  }
  return number >= bound("minimum", -HUGE_VALL) && number > bound("exclusiveMinimum", -HUGE_VALL) &&
         number <= bound("maximum", HUGE_VALL) && number < bound("exclusiveMaximum", HUGE_VALL);
}

class Validation {
 public:
  Validation(const Document& document, Budget& budget) : document_(document), budget_(budget) {}

  bool holds(const Json& schema, const Json& value) {
    spend(kStepsForSchema + (keyword(schema, "pattern") ? kStepsForPattern : 0));
    if ((types_of(schema) & type_of_value(value)) == 0) return false;
    if (value.is_number() && !number_holds(schema, value)) return false;
    if (value.is_string() && !string_holds(schema, value.get_ref<const std::string&>())) return false;
    if (value.is_array() && !array_holds(schema, value)) return false;
    if (value.is_object() && !object_holds(schema, value)) return false;
    const auto is_value = [&](const Json& other) { return are_equal(other, value); };
    const Json *only = keyword(schema, "const"), *listed = keyword(schema, "enum");
    if ((only && !is_value(*only)) || (listed && std::none_of(listed->begin(), listed->end(), is_value)))
      return false;
    return combinations_hold(schema, value);
  }

 private:
  void spend(int64_t steps) {
    if ((budget_.steps -= steps) < 0)
      document_.refuse(document_.root(),
                       "it is too large: checking values against it takes too long. Simplify it.");
  }

  bool holds_if_given(const Json* schema, const Json& value) { return !schema || holds(*schema, value); }

  // The order of an object's members does not matter.
  bool are_equal(const Json& a, const Json& b) {
    spend(1);
    if (a.is_number() && b.is_number()) return exact_number(a) == exact_number(b);
    if (!a.is_structured() || a.type() != b.type() || a.size() != b.size())
      return !a.is_structured() && a == b;
    size_t index = 0;
    for (auto item = a.begin(); item != a.end(); ++item) {
      const Json* other = a.is_array() ? &b[index++] : keyword(b, item.key());
      if (!other || !are_equal(*item, *other)) return false;
    }
    return true;
  }

  bool combinations_hold(const Json& schema, const Json& value) {
    const auto fits = [&](const Json& inner) { return holds(inner, value); };
    const Json& all = keyword_or_empty(schema, "allOf");
    if (!holds_if_given(document_.target_of(schema), value) || !std::all_of(all.begin(), all.end(), fits))
      return false;
    const Json *any = keyword(schema, "anyOf"), *one = keyword(schema, "oneOf"),
               *never = keyword(schema, "not");
    if (any && std::none_of(any->begin(), any->end(), fits)) return false;
    if ((one && std::count_if(one->begin(), one->end(), fits) != 1) || (never && fits(*never))) return false;
    const Json* condition = keyword(schema, "if");
    return !condition || holds_if_given(keyword(schema, fits(*condition) ? "then" : "else"), value);
  }

  bool string_holds(const Json& schema, const std::string& text) const {
    const size_t length = text.size() - std::count_if(text.begin(), text.end(), is_continuation_byte);
    const Json* pattern = keyword(schema, "pattern");
    return within_counts(schema, "minLength", "maxLength", length) &&
           (!pattern || document_.matches(pattern->get_ref<const std::string&>(), text));
  }

  bool array_holds(const Json& schema, const Json& items) {
    const Json *unique = keyword(schema, "uniqueItems"), *wanted = keyword(schema, "contains");
    size_t found = 0;
    for (int64_t i = 0; i < std::ssize(items); ++i) {
      if (!holds_if_given(item_schema(schema, i), items[i])) return false;
      found += wanted && holds(*wanted, items[i]);
      for (int64_t j = 0; j < i && unique && unique->get<bool>(); ++j) {
        if (are_equal(items[i], items[j])) return false;
      }
    }
    if (wanted && !within_counts(schema, "minContains", "maxContains", found)) return false;
    if (wanted && found == 0 && !keyword(schema, "minContains")) return false;
    return within_counts(schema, "minItems", "maxItems", items.size());
  }

  bool object_holds(const Json& schema, const Json& object) {
    const auto has_all = [&](const Json& names) {
      return std::all_of(names.begin(), names.end(), [&](const Json& name) {
        return keyword(object, name.get_ref<const std::string&>());
      });
    };
    for (const auto& [name, member] : object.items()) {
      for (const Json* own : document_.member_schemas(schema, name)) {
        if (!holds(*own, member)) return false;
      }
      if (!holds_if_given(keyword(schema, "propertyNames"), name) ||
          !has_all(keyword_or_empty(keyword_or_empty(schema, "dependentRequired"), name)) ||
          !holds_if_given(keyword(keyword_or_empty(schema, "dependentSchemas"), name), object))
        return false;
    }
    return has_all(keyword_or_empty(schema, "required")) &&
           within_counts(schema, "minProperties", "maxProperties", object.size());
  }

  const Document& document_;
  Budget& budget_;
};

}  // namespace

bool validates(const Document& document, const Json& schema, const Json& value, Budget& budget) {
  return Validation(document, budget).holds(schema, value);
}

}  // namespace schema

SchemaValidator::SchemaValidator(const Json& schema, const std::string& origin)
    : document_(std::make_shared<const schema::Document>(parse_json(to_line(schema), origin), origin)) {}

bool SchemaValidator::accepts(std::string_view text) const {
  const Json value = parse_json_or_null(text);
  schema::Budget budget;
  return (!value.is_null() || trimmed(text) == "null") &&
         schema::validates(*document_, document_->root(), value, budget);
}

}  // namespace lathe
