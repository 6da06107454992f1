#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/os/files.h"
#include "data/examples/layout.h"

namespace lathe {

struct EncodedRow {
  LaidOutRow laid_out = {};
  std::string mark;  // see TrainingRow
  std::vector<std::string> unused_keys;
  bool prompt_is_blank = false, answer_is_blank = false;
  bool is_pair = false;  // so two examples are expected
};

// Says what happened to the rows of a file that are not trained just as they stand.
class RowReport {
 public:
  RowReport(Path file, int64_t max_length) : file_(std::move(file)), max_length_(max_length) {}

  void add(const EncodedRow& row, int64_t line);
  int64_t truncated() const { return cut_short_.count; }
  // Warns, or refuses a file that leaves nothing to train on.
  void finish() const;

 private:
  struct Lines {
    int64_t count = 0;
    std::vector<int64_t> first;

    void add(int64_t line);
  };

  std::string list(const Lines& lines) const;

  Path file_;
  int64_t max_length_, rows_ = 0, kept_ = 0, longest_ = 0;
  bool longest_is_estimate_ = false;
  Lines cut_short_, cut_away_, unanswered_, unprompted_, blank_, split_;
  std::map<std::string, Lines> marks_, losses_;
};

}  // namespace lathe
