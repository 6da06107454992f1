#include "formats/tensorboard.h"

#include <array>

#include "core/error.h"
#include "core/little_endian.h"

namespace lathe {
namespace {

// The field numbers of TensorFlow's event.proto and summary.proto.
constexpr int kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5, kSessionLog = 7;
constexpr int kSummaryValue = 1, kTag = 1, kSimpleValue = 2;
constexpr int kSessionStatus = 1, kSessionStart = 1;

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kSized = 2, kFixed32 = 5 };

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string field(int number, WireType type, const std::string& bytes) {
  return varint(number << 3 | type) + (type == kSized ? varint(bytes.size()) : "") + bytes;
}

constexpr auto kCrcTable = [] {
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; ++bit) table[byte] = (table[byte] >> 1) ^ (table[byte] & 1 ? 0x82f63b78 : 0);
  }
  return table;
}();

// The bytes, then their CRC-32C as TFRecord masks it.
std::string with_checksum(const std::string& bytes) {
  uint32_t crc = ~0u;
  for (const char byte : bytes) crc = (crc >> 8) ^ kCrcTable[(crc ^ byte) & 0xff];
  return bytes + bytes_of<uint32_t>(std::rotr(~crc, 15) + 0xa282ead8);
}

}  // namespace

EventFile::EventFile(Path path, double time) : path_(std::move(path)), file_(path_, std::ios::binary) {
  if (!file_) fail_input("{}: cannot write there. Choose another folder for TensorBoard.", path_.string());
  add_event(0, time, field(kFileVersion, kSized, "brain.Event:2"));
  add_event(0, time, field(kSessionLog, kSized, field(kSessionStatus, kVarint, varint(kSessionStart))));
}

void EventFile::add(int64_t step, double time, const std::vector<std::pair<std::string, float>>& scalars) {
  std::string summary;
  for (const auto& [tag, value] : scalars) {
    summary += field(kSummaryValue, kSized,
                     field(kTag, kSized, tag) + field(kSimpleValue, kFixed32, bytes_of(value)));
  }
  add_event(step, time, field(kSummary, kSized, summary));
}

void EventFile::flush() {
  if (!file_.flush()) fail("{}: cannot write. Is the disk full?", path_.string());
}

void EventFile::add_event(int64_t step, double time, const std::string& content) {
  const std::string event =
      field(kWallTime, kFixed64, bytes_of(time)) + field(kStep, kVarint, varint(step)) + content;
  file_ << with_checksum(bytes_of<uint64_t>(event.size())) << with_checksum(event);
}

}  // namespace lathe
