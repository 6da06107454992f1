#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace lathe {

// Turns tokens' bytes into chunks of valid UTF-8 that end at the first stop string. It holds back only what
// could still become a character or a stop string, so the chunks join to the same text however the bytes were
// split.
class SampleText {
 public:
  // `stops` must outlive this.
  explicit SampleText(std::span<const std::string> stops) : stops_(stops) {}

  std::string push(std::string_view bytes);
  // What was held back, for when no more bytes will come.
  std::string flush();

  // The stop string that ended the text, which is not part of it.
  const std::optional<std::string>& stopped_by() const { return stopped_by_; }

 private:
  std::span<const std::string> stops_;
  std::string held_;
  std::optional<std::string> stopped_by_;
};

}  // namespace lathe
