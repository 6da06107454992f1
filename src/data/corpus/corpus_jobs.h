#pragma once

#include <functional>
#include <string>
#include <vector>

#include "data/examples/dataset.h"

// Building and merging corpora. Both jobs show their progress, and take constant memory.
namespace lathe {

struct CorpusJob {
  std::vector<std::string> inputs;
  Path out;  // the prefix
  bool overwrite = false;
  // Polled often. If it returns true, the job fails and leaves nothing behind.
  std::function<bool()> should_stop;
  std::vector<std::string> text_keys = {};  // all that are built from these inputs, by this job or another
};

struct CorpusResult {
  std::string prefix;
  int64_t documents = 0;
  int64_t tokens = 0;
};

// From files and folders of them, as DocumentEncoder reads them.
CorpusResult build_corpus(const CorpusJob& job, const ReadOptions& options, const TextFormat& format,
                          ThreadPool& threads);

// From corpora and folders of them, in the order given. Holes in sparse files stay holes.
CorpusResult merge_corpora(const CorpusJob& job);

}  // namespace lathe
