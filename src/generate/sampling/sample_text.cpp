#include "generate/sampling/sample_text.h"

#include <algorithm>
#include <utility>

#include "text/utf8.h"

namespace lathe {

std::string SampleText::push(std::string_view bytes) {
  if (stopped_by_) return {};
  held_ += bytes;
  // The stop that ends first wins, as it would if the bytes came one by one.
  size_t stop_end = std::string::npos;
  for (const std::string& stop : stops_) {
    const size_t at = held_.find(stop);
    if (stop.empty() || at == std::string::npos || at + stop.size() >= stop_end) continue;
    stop_end = at + stop.size();
    stopped_by_ = stop;
  }
  if (stopped_by_) {
    held_.resize(stop_end - stopped_by_->size());
    return flush();
  }

  size_t ready = held_.size();
  for (const std::string_view stop : stops_) {
    for (size_t length = std::min(stop.size(), held_.size()); length > 0; --length) {
      if (held_.ends_with(stop.substr(0, length))) ready = std::min(ready, held_.size() - length);
    }
  }
  ready -= incomplete_utf8_tail(std::string_view(held_).substr(0, ready));
  std::string chunk = repair_utf8(std::string_view(held_).substr(0, ready));
  held_.erase(0, ready);
  return chunk;
}

std::string SampleText::flush() { return repair_utf8(std::exchange(held_, {})); }

}  // namespace lathe
