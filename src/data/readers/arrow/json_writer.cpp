#include "data/readers/arrow/json_writer.h"

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/scalar.h>
#include <arrow/util/float16.h>
#include <arrow/util/ree_util.h>
#include <arrow/util/utf8.h>
#include <arrow/visit_array_inline.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace lathe {
namespace {

using ArrayPointer = std::shared_ptr<arrow::Array>;

void append_quoted(std::string_view text, std::string& row) {
  const auto needs_escape = [](char c) { return c == '"' || c == '\\' || static_cast<uint8_t>(c) < ' '; };
  row += '"';
  for (auto at = text.begin();; ++at) {
    const auto plain = at;
    at = std::find_if(at, text.end(), needs_escape);
    row.append(plain, at);
    if (at == text.end()) break;
    row += *at == '\n' ? "\\n" : *at < ' ' ? fmt::format("\\u{:04x}", int{*at}) : std::string{'\\', *at};
  }
  row += '"';
}

// As Python's json module writes it, with the fewest digits that give back a value of this type.
template <class Real>
void append_real(Real value, std::string& row) {
  if (!std::isfinite(value)) {
    row += std::isnan(value) ? "NaN" : value < 0 ? "-Infinity" : "Infinity";
    return;
  }
  const std::string digits = fmt::format("{}", value);
  row += digits.find_first_of(".e") == digits.npos ? digits + ".0" : digits;
}

// Arrow's own spelling changes to an exponent for small values.
std::string with_decimal_point(std::string integer, int scale) {
  constexpr int kMostDigits = 76;
  if (scale == 0) return integer;
  if (scale < 0 || scale > kMostDigits) return fmt::format("{}e{}", integer, -int64_t{scale});
  const size_t sign = integer.starts_with('-');
  integer.insert(sign, std::max<int64_t>(scale + 1 + static_cast<int64_t>(sign) - std::ssize(integer), 0),
                 '0');
  return integer.insert(integer.size() - scale, ".");
}

// The writer of one column, or of a part of one. Arrow calls Visit() with the array's own class.
class WriterMaker {
 public:
  WriterMaker(const ColumnRequest& request, std::set<std::string>& binary_columns, std::string path = {})
      : request_(request), binary_columns_(binary_columns), path_(std::move(path)) {}

  ItemWriter make(const ArrayPointer& array) {
    if (const arrow::Status status = arrow::VisitArrayInline(*array, this); !status.ok())
      throw std::runtime_error(status.message());
    return [array, write = std::move(writer_), most = request_.longest_row](int64_t i, std::string& row) {
      array->IsNull(i) ? void(row += "null") : write(i, row);
      // A dictionary lets a small file hold a huge row.
      if (row.size() > most) throw RowTooLong();
    };
  }

  template <class Array>
  arrow::Status Visit(const Array& array) {  // NOLINT(readability-identifier-naming)
    writer_ = writer_of(array);
    return arrow::Status::OK();
  }

 private:
  ItemWriter child(const ArrayPointer& array, const std::string& name = {}) const {
    const char* dot = path_.empty() || name.empty() ? "" : ".";
    return WriterMaker(request_, binary_columns_, path_ + dot + name).make(array);
  }

  template <class Array>
  ItemWriter writer_of(const Array& array) const {
    using Type = typename Array::TypeClass;
    if constexpr (arrow::is_integer_type<Type>::value || arrow::is_boolean_type<Type>::value) {
      return [&array](int64_t i, std::string& row) { row += fmt::to_string(array.Value(i)); };
    } else if constexpr (std::is_same_v<Type, arrow::HalfFloatType>) {
      return [&array](int64_t i, std::string& row) {
        append_real(arrow::util::Float16::FromBits(array.Value(i)).ToFloat(), row);
      };
    } else if constexpr (arrow::is_floating_type<Type>::value) {
      return [&array](int64_t i, std::string& row) { append_real(array.Value(i), row); };
    } else if constexpr (arrow::is_decimal_type<Type>::value) {
      using Decimal = typename arrow::TypeTraits<Type>::ScalarType::ValueType;
      return [&array, scale = static_cast<const Type&>(*array.type()).scale()](int64_t i, std::string& row) {
        row += with_decimal_point(Decimal(array.GetValue(i)).ToIntegerString(), scale);
      };
    } else if constexpr (requires { std::string_view(array.GetView(0)); }) {
      return text_writer(array);
    } else if constexpr (requires { array.value_length(0); }) {
      return list_writer(array, child(array.values()), "[]");
    } else if constexpr (arrow::is_union_type<Type>::value) {
      return union_writer(array);
    } else {  // dates, times and intervals
      return [&array](int64_t i, std::string& row) {
        append_quoted(array.GetScalar(i).ValueOrDie()->ToString(), row);
      };
    }
  }

  // Older writers store text as bytes. Other bytes, such as an image's, have no place in JSON.
  template <class Array>
  ItemWriter text_writer(const Array& array) const {
    const bool is_text = arrow::is_string(array.type_id()) || array.type_id() == arrow::Type::STRING_VIEW;
    return [&array, is_text, &columns = binary_columns_, path = path_](int64_t i, std::string& row) {
      if (is_text || arrow::util::ValidateUTF8(array.GetView(i))) return append_quoted(array.GetView(i), row);
      columns.insert(path);
      row += "null";
    };
  }

  template <class Array>
  static ItemWriter list_writer(const Array& array, ItemWriter item, const char* brackets) {
    return [&array, item = std::move(item), brackets](int64_t i, std::string& row) {
      row += brackets[0];
      for (int64_t k = 0; k < array.value_length(i); ++k) {
        if (k > 0) row += ',';
        item(array.value_offset(i) + k, row);
      }
      row += brackets[1];
    };
  }

  template <class Array>
  ItemWriter union_writer(const Array& array) const {
    std::vector<ItemWriter> choices;
    choices.reserve(array.num_fields());
    for (int k = 0; k < array.num_fields(); ++k) choices.push_back(child(array.field(k)));
    return [&array, choices = std::move(choices)](int64_t i, std::string& row) {
      const ItemWriter& chosen = choices[array.child_id(i)];
      if constexpr (std::is_same_v<Array, arrow::DenseUnionArray>) i = array.value_offset(i);
      chosen(i, row);
    };
  }

  ItemWriter writer_of(const arrow::StructArray& array) const {
    std::vector<std::pair<std::string, ItemWriter>> members;
    std::set<std::string> names;
    for (int k = 0; k < array.num_fields(); ++k) {
      const std::string& name = array.type()->field(k)->name();
      if (!arrow::util::ValidateUTF8(name)) throw std::runtime_error("a column's name is not valid UTF-8");
      if (!names.insert(name).second) throw std::runtime_error("two columns are named \"" + name + "\"");
      std::string key = k > 0 ? "," : "";
      append_quoted(name, key);
      members.emplace_back(key + ":", child(array.field(k), name));
    }
    return [members = std::move(members)](int64_t i, std::string& row) {
      row += '{';
      for (const auto& [key, value] : members) value(i, row += key);
      row += '}';
    };
  }

  // An object if the keys are text, and else a list of keys and values.
  ItemWriter writer_of(const arrow::MapArray& array) const {
    if (!arrow::is_string(array.keys()->type_id())) return list_writer(array, child(array.values()), "[]");
    const auto& entries = static_cast<const arrow::StructArray&>(*array.values());
    const auto entry = [key = child(entries.field(0)), item = child(entries.field(1))](int64_t i,
                                                                                       std::string& row) {
      key(i, row);
      item(i, row += ':');
    };
    return list_writer(array, entry, "{}");
  }

  ItemWriter writer_of(const arrow::DictionaryArray& array) const {
    return [&array, value = child(array.dictionary())](int64_t i, std::string& row) {
      value(array.GetValueIndex(i), row);
    };
  }

  ItemWriter writer_of(const arrow::RunEndEncodedArray& array) const {
    return
        [span = arrow::ArraySpan(*array.data()), value = child(array.values())](int64_t i, std::string& row) {
          value(arrow::ree_util::FindPhysicalIndex(span, i, span.offset), row);
        };
  }

  ItemWriter writer_of(const arrow::ExtensionArray& array) const {
    const ArrayPointer& storage = array.storage();
    if (array.extension_type()->extension_name() != "arrow.json") return child(storage);
    // Arrow does not check these values. One that is not JSON stays text, so that it cannot spill into
    // others.
    return [storage, is_json = request_.is_json](int64_t i, std::string& row) {
      const auto scalar =
          std::static_pointer_cast<arrow::BaseBinaryScalar>(storage->GetScalar(i).ValueOrDie());
      if (!is_json(scalar->view())) return append_quoted(scalar->view(), row);
      std::string_view text = scalar->view();
      if (text.starts_with("\uFEFF")) text.remove_prefix(3);
      std::replace_copy(text.begin(), text.end(), std::back_inserter(row), '\n', ' ');
    };
  }

  const ColumnRequest& request_;
  std::set<std::string>& binary_columns_;
  std::string path_;
  ItemWriter writer_;
};

}  // namespace

ItemWriter make_json_writer(const ArrayPointer& array, const ColumnRequest& request,
                            std::set<std::string>& binary_columns) {
  arrow::util::InitializeUTF8();
  return WriterMaker(request, binary_columns).make(array);
}

}  // namespace lathe
