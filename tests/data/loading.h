#pragma once

#include <string>

#include "data/formats_under_test.h"

namespace lathe {

inline Dataset load(const std::string& bytes, const TextFormat& format = base_format(),
                    const RowKeys& keys = {}, int64_t max_length = 1000, const char* name = "rows.jsonl") {
  const TempFolder folder;
  static ThreadPool threads(2);
  return load_dataset({folder.write(name, bytes)}, ReadOptions{keys}, format, max_length, threads);
}

inline std::string first(const std::string& bytes, const TextFormat& format = base_format(),
                         const RowKeys& keys = {}) {
  return spelled(load(bytes, format, keys).examples.at(0));
}

struct Loaded {
  std::vector<std::string> examples;  // spelled
  std::string log;
};

inline Loaded load_with_log(const std::string& bytes, const TextFormat& format, const RowKeys& keys = {},
                            int64_t max_length = 100000, const char* name = "rows.jsonl") {
  Loaded loaded;
  testing::internal::CaptureStderr();
  try {
    for (const Example& example : load(bytes, format, keys, max_length, name).examples)
      loaded.examples.push_back(spelled(example));
  } catch (...) {
    testing::internal::GetCapturedStderr();
    throw;
  }
  loaded.log = testing::internal::GetCapturedStderr();
  return loaded;
}

}  // namespace lathe
