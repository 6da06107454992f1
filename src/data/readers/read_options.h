#pragma once

#include <cstdint>
#include <string>

namespace lathe {

class Fields;

// Where a row keeps its text, as dotted paths such as "instances.0.output". Empty: detect by the keys.
struct RowKeys {
  std::string prompt;
  std::string completion;
  std::string text;
  std::string weight = {};  // of the row in the loss; never detected
  // The optional parts of the prompt and the answer. The usual keys are detected unless `prompt` is named.
  std::string system = {}, input = {}, history = {}, reasoning = {};
  bool weight_is_optional = false;                     // as in validation, whose loss is not weighted
  std::string chosen = {}, rejected = {}, label = {};  // of preference rows
};

// What the rows of a dataset are read as.
enum class RowUse : uint8_t {
  examples,
  pairs,     // a chosen and a rejected answer
  verdicts,  // an answer with a label that says whether it is good; or a pair
};

// How a user's files are read.
struct ReadOptions {
  RowKeys keys;
  std::string encoding = {};  // as iconv names it; default: UTF-8, or what a byte-order mark says
  RowUse use = RowUse::examples;
};

// Adds --encoding.
void add_encoding_field(Fields& fields, std::string& encoding);

}  // namespace lathe
