#include "data/readers/markup.h"

#include <utility>

#include "core/ascii.h"
#include "core/error.h"
#include "core/progress.h"
#include "data/readers/data_files.h"
#include "text/text_file.h"

namespace lathe {
namespace {

// Null for prose and for source code, which people do train on as it is.
const char* markup_of(const Path& path, std::string_view start) {
  constexpr std::pair<std::string_view, const char*> kByExtension[] = {
      {".yaml", "YAML"},     {".yml", "YAML"},    {".toml", "TOML"},     {".ini", "INI"},
      {".xml", "XML"},       {".tmx", "XML"},     {".xliff", "XML"},     {".html", "HTML"},
      {".htm", "HTML"},      {".xhtml", "HTML"},  {".rtf", "RTF"},       {".pdf", "PDF"},
      {".json5", "JSON5"},   {".jsonc", "JSON"},  {".srt", "subtitles"}, {".vtt", "subtitles"},
      {".eml", "mail"},      {".mbox", "mail"},   {".warc", "WARC"},     {".wet", "WARC"},
      {".tab", "a table"},   {".psv", "a table"}, {".arff", "a table"},  {".conll", "a table"},
      {".conllu", "a table"}};
  constexpr std::pair<std::string_view, const char*> kByStart[] = {
      {"<?xml", "XML"},  {"<!doctype html", "HTML"}, {"<html", "HTML"},     {"{\\rtf", "RTF"},
      {"%yaml", "YAML"}, {"warc/", "WARC"},          {"%!ps", "PostScript"}};
  const std::string extension = data_extension(path);
  for (const auto& [known, name] : kByExtension) {
    if (extension == known) return name;
  }
  const std::string opening = lower_case(std::string(trimmed(start).substr(0, 32)));
  for (const auto& [known, name] : kByStart) {
    if (opening.starts_with(known)) return name;
  }
  return nullptr;
}

}  // namespace

void warn_unless_prose(const Path& path, std::string_view start) {
  if (looks_binary(start))
    return warn(
        fmt::format("{}: read as plain text, though it holds zero bytes. Check the file.", path.string()));
  const char* markup = format_by_name(path) == DataFormat::text ? nullptr : markup_of(path, start);
  if (!markup) return;
  warn(
      fmt::format("{}: looks like {}, and is read as plain text with all its syntax. Save its rows as JSONL "
                  "or CSV, or name "
                  "it .txt if that is what you mean.",
                  path.string(), markup));
}

}  // namespace lathe
