#include "formats/tensorboard.h"

#include <protozero/pbf_writer.hpp>

#include <array>

#include "core/little_endian.h"

namespace lathe {
namespace {

// The field numbers of TensorFlow's event.proto and summary.proto.
constexpr int kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5, kSessionLog = 7;
constexpr int kSummaryValue = 1, kTag = 1, kSimpleValue = 2;
constexpr int kSessionStatus = 1, kSessionStart = 1;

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

EventFile::EventFile(Path path, double time) : file_(std::move(path), /*keeps_contents=*/false) {
  add_event(0, time, kFileVersion, "brain.Event:2");
  std::string session;
  protozero::pbf_writer(session).add_enum(kSessionStatus, kSessionStart);
  add_event(0, time, kSessionLog, session);
}

void EventFile::add(int64_t step, double time, const std::vector<std::pair<std::string, float>>& scalars) {
  std::string summary;
  protozero::pbf_writer values(summary);
  for (const auto& [tag, scalar] : scalars) {
    protozero::pbf_writer value(values, kSummaryValue);
    value.add_string(kTag, tag);
    value.add_float(kSimpleValue, scalar);
  }
  add_event(step, time, kSummary, summary);
}

void EventFile::add_event(int64_t step, double time, int field, const std::string& content) {
  std::string event;
  protozero::pbf_writer writer(event);
  writer.add_double(kWallTime, time);
  writer.add_int64(kStep, step);
  writer.add_bytes(field, content);
  file_.add(with_checksum(bytes_of<uint64_t>(event.size())) + with_checksum(event));
}

}  // namespace lathe
