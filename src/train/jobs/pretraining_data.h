#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/corpus/source_list.h"
#include "train/run.h"

namespace lathe {

struct PretrainingSources {
  // Each is the words of Megatron's --data-path: `PATH...` or `WEIGHT PATH WEIGHT PATH...`. A path is a text
  // or JSONL file, a corpus (with or without .bin or .idx), or a folder of corpora. See read_source_list()
  // too.
  std::vector<std::string> data, validation, test;
  std::string split;            // weights of training, validation and test, such as "98,1,1"
  double validation_share = 0;  // or the end of each source's tokens, held out
  std::string text_key;
  int64_t sequence_length = 256;
  int64_t validation_sequences = 0;  // caps validation and test; default: all of a text, 256 with a corpus
  bool mask_after_end = false;       // nothing is predicted from an end-of-document token
  std::string encoding = {};
};

constexpr int64_t kVocabularyMultiple = 128;

// A vocabulary for a new model that has no tokenizer; empty unless every source is a corpus. Small corpora
// are read whole, and give their largest id plus one. Large ones are sampled, and that is rounded up to a
// multiple of kVocabularyMultiple.
std::optional<int64_t> corpus_vocabulary(const PretrainingSources& sources);

struct PretrainingData {
  TrainingData data;  // refers to none of the arguments that made it; at() refuses ids that the model lacks
  std::string summary;
};

// Takes the seed and whether to shuffle from `options`. Only text needs the model to have a tokenizer.
PretrainingData load_pretraining_data(const PretrainingSources& sources, const Model& model,
                                      const TrainOptions& options, ThreadPool& threads);

}  // namespace lathe
