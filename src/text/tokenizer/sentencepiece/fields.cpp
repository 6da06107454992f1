#include "text/tokenizer/sentencepiece/fields.h"

#include <cstring>

namespace lathe {
namespace {

// One field of a protocol buffer: a number, or bytes such as those of an inner message.
struct ProtoField {
  uint64_t tag = 0, number = 0;
  std::string_view bytes;
};

uint64_t take_varint(std::string_view& bytes) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64 && !bytes.empty(); shift += 7) {
    const auto byte = static_cast<uint8_t>(bytes.front());
    bytes.remove_prefix(1);
    value |= uint64_t{byte & 127u} << shift;
    if (byte < 128) break;
  }
  return value;
}

ProtoField take_field(std::string_view& message) {
  constexpr uint64_t kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5;
  const uint64_t key = take_varint(message), type = key & 7;
  ProtoField field{key >> 3};
  if (type == kVarint) field.number = take_varint(message);
  const uint64_t length = type == kBytes     ? take_varint(message)
                          : type == kFixed64 ? 8
                          : type == kFixed32 ? 4
                                             : 0;
  field.bytes = message.substr(0, length);
  message.remove_prefix(field.bytes.size());
  return field;
}

}  // namespace

SentencePieceFields read_sentencepiece_fields(std::string_view bytes) {
  // The tags of sentencepiece_model.proto.
  constexpr uint64_t kPiece = 1, kScore = 2, kPieceType = 3;
  constexpr uint64_t kTrainer = 2, kModelType = 3, kBpe = 2;
  constexpr uint64_t kNormalizer = 3, kCharacterMap = 2, kTrimsSpaces = 4;
  SentencePieceFields result;
  bool trims = true;
  while (!bytes.empty()) {
    ProtoField part = take_field(bytes);
    if (part.tag == kPiece) result.pieces.emplace_back();
    while (!part.bytes.empty()) {
      const ProtoField field = take_field(part.bytes);
      if (part.tag == kPiece && field.tag == kScore && field.bytes.size() == sizeof(float))
        std::memcpy(&result.pieces.back().score, field.bytes.data(), sizeof(float));
      if (part.tag == kPiece && field.tag == kPieceType) result.pieces.back().type = field.number;
      if (part.tag == kTrainer && field.tag == kModelType) result.is_bpe = field.number == kBpe;
      if (part.tag == kNormalizer && field.tag == kCharacterMap) result.character_map = field.bytes;
      if (part.tag == kNormalizer && field.tag == kTrimsSpaces) trims = field.number != 0;
    }
  }
  result.normalizes = trims || !result.character_map.empty();
  return result;
}

}  // namespace lathe
