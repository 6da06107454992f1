#pragma once

#include <optional>
#include <string>
#include <vector>

#include "train/jobs/finetuning_data.h"

// The rows of a job that samples its own answers.
namespace lathe {

struct Prompt {
  std::vector<TokenId> ids;
  std::string
      row;  // as JSON. Its "prompt" is the text or the messages, whichever key the file has them under.
  std::optional<std::string> answer;  // the reference, if the row has one
  std::string place;                  // its file and line
};

struct PromptSet {
  std::vector<Prompt> training, validation;
  int64_t longest = 0;                        // tokens of a prompt
  std::string identity, validation_identity;  // hashes; the second is empty without held-out rows
  std::string summary;                        // for the log; ends in a newline
};

// Removes those of finetune's fields that are about given answers, and rewords the help of others.
void fit_fields_to_prompts(Fields& fields);

// Needs only the model's config and tokenizer. Prompts of more than `sources.max_length` tokens are left out.
PromptSet load_prompts(const FinetuningSources& sources, const Model& model, const RunOptions& run,
                       ThreadPool& threads);

}  // namespace lathe
