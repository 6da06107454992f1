#include "text/tokenizer/sentencepiece/fields.h"

#include <protozero/pbf_reader.hpp>

namespace lathe {
namespace {

using Wire = protozero::pbf_wire_type;
using protozero::pbf_reader, protozero::tag_and_type;

// The field numbers are those of sentencepiece_model.proto. As in protobuf, a field of another wire type is
// skipped.

SentencePieceFields::Entry read_piece(pbf_reader piece) {
  constexpr uint32_t kScore = tag_and_type(2, Wire::fixed32), kType = tag_and_type(3, Wire::varint);
  SentencePieceFields::Entry entry;
  while (piece.next()) {
    switch (piece.tag_and_type()) {
      case kScore: entry.score = piece.get_float(); break;
      case kType: entry.type = piece.get_uint64(); break;
      default: piece.skip();
    }
  }
  return entry;
}

void read_trainer(pbf_reader trainer, SentencePieceFields& fields) {
  constexpr uint32_t kModelType = 3, kBpe = 2;
  while (trainer.next(kModelType, Wire::varint)) fields.is_bpe = trainer.get_uint64() == kBpe;
}

void read_normalizer(pbf_reader normalizer, SentencePieceFields& fields) {
  constexpr uint32_t kCharacterMap = tag_and_type(2, Wire::length_delimited);
  constexpr uint32_t kTrimsSpaces = tag_and_type(4, Wire::varint);
  while (normalizer.next()) {
    switch (normalizer.tag_and_type()) {
      case kCharacterMap: {
        const protozero::data_view map = normalizer.get_view();
        fields.character_map = {map.data(), map.size()};
        break;
      }
      case kTrimsSpaces: fields.trims_spaces = normalizer.get_uint64() != 0; break;
      default: normalizer.skip();
    }
  }
}

}  // namespace

SentencePieceFields read_sentencepiece_fields(std::string_view bytes) {
  constexpr uint32_t kPieceField = tag_and_type(1, Wire::length_delimited);
  constexpr uint32_t kTrainerField = tag_and_type(2, Wire::length_delimited);
  constexpr uint32_t kNormalizerField = tag_and_type(3, Wire::length_delimited);
  using Damage = SentencePieceFields::Damage;
  SentencePieceFields fields;
  pbf_reader model(bytes.data(), bytes.size());
  uint32_t field = 0;
  try {
    for (; model.next(); field = 0) {
      field = model.tag_and_type();
      switch (field) {
        case kPieceField: fields.pieces.push_back(read_piece(model.get_message())); break;
        case kTrainerField: read_trainer(model.get_message(), fields); break;
        case kNormalizerField: read_normalizer(model.get_message(), fields); break;
        default: model.skip();
      }
    }
  } catch (const protozero::exception&) {
    fields.damage = field == kNormalizerField ? Damage::in_normalizer : Damage::elsewhere;
  }
  return fields;
}

}  // namespace lathe
