#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "core/token_id.h"
#include "dist/ranks.h"

// Distributed generation. Each rank has prompts of its own, and only text is sent back. Every rank calls each
// function, and they all work on a rank that runs alone.
namespace lathe {

struct ScatteredPrompts {
  int64_t total = 0;
  std::map<int64_t, std::vector<TokenId>> mine;  // by index
};

// Rank 0 calls `read`, for however long it takes, and scatters the prompts round-robin over groups of
// `group_size` consecutive ranks. The ranks of a group get the same ones.
ScatteredPrompts scatter_prompts(Ranks& ranks, const std::function<std::vector<std::vector<TokenId>>()>& read,
                                 int group_size = 1);

// Numbered outputs from all ranks, printed by rank 0 in order and each as early as possible: the first
// unfinished one streams.
class OrderedOutput {
 public:
  using Print = std::function<void(std::string_view)>;

  OrderedOutput(Ranks& ranks, Print print) : ranks_(ranks), print_(std::move(print)) {}

  // Adds what one token gave to output `number`.
  void write(int64_t number, std::string_view text, bool last);
  // Calls `step`, which writes, until it returns false. Returns when every rank has got there.
  // `on_progress` is called whenever the counts below may have moved.
  void run(const std::function<bool()>& step, const std::function<void()>& on_progress);

  // On rank 0, these count what has arrived from all ranks.
  int64_t finished() const { return finished_; }
  int64_t tokens() const { return tokens_; }

 private:
  struct Pending {
    std::string text;
    bool complete = false;
  };

  void unpack(std::string_view bytes);

  Ranks& ranks_;
  Print print_;
  std::string outgoing_;
  std::map<int64_t, Pending> pending_;
  int64_t next_ = 0, finished_ = 0, tokens_ = 0;
};

}  // namespace lathe
