#include "data/readers/read_options.h"

#include "core/options/fields.h"
#include "text/encoding.h"

namespace lathe {

void add_encoding_field(Fields& fields, std::string& encoding) {
  fields.add("--encoding", encoding, "Of text, JSON and CSV files, such as windows-1252 (default: UTF-8)");
  // A wrong name is refused before a model is loaded.
  fields.add_check([&encoding] {
    if (!encoding.empty()) const Utf8Converter known(encoding);
  });
}

}  // namespace lathe
