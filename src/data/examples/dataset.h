#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "chat/text_format.h"
#include "core/os/files.h"
#include "core/threads.h"
#include "data/examples/example_store.h"
#include "data/readers/read_options.h"

namespace lathe {

struct Dataset {
  ExampleStore examples;
  std::string
      kind;  // "messages", "sharegpt", "alpaca", "prompt/completion" or "text"; several, if files differ
  int64_t truncated = 0;
  std::vector<int64_t> dropped_lines;   // rows that are marked bad, or left with no trained token
  std::map<size_t, std::string> files;  // by the index of their first example, as loaded

  // As place_in() gives it.
  std::string place_of(size_t example) const;
};

// Reads files and folders of examples, a block at a time, and cuts each example at `max_length`. Warns about
// what was cut or dropped, and refuses a file that leaves nothing to train on.
Dataset load_dataset(const std::vector<Path>& paths, const ReadOptions& options, const TextFormat& format,
                     int64_t max_length, ThreadPool& threads);

}  // namespace lathe
