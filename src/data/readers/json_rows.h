#pragma once

#include <string_view>

// Where rows of JSON start and end, found without parsing them.
namespace lathe {

constexpr size_t kBrokenRow = std::string_view::npos, kUnfinishedRow = kBrokenRow - 1;

// Whether the text opens an object with a key, perhaps inside an array.
bool starts_like_rows(std::string_view text);

// The length of the object or array that `text` starts with. If it is not closed, tells whether more text
// could close it.
size_t bracketed_length(std::string_view text);

// The part of a broken row that lets the parser put the fault on the right line. A row that has a line to
// itself must not run on into the next.
std::string_view broken_row(std::string_view rest);

}  // namespace lathe
