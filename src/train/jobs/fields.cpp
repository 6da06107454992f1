#include "train/jobs/fields.h"

#include "checkpoints/model_fields.h"
#include "core/error.h"
#include "data/readers/read_options.h"
#include "train/fields.h"

namespace lathe {
namespace {

constexpr const char* kShapeSizes = "A new model's sizes";
constexpr const char* kShapeParts = "Its parts (defaults: llama's / gpt's)";

// Resuming compares hashes of the model and of the tokenized data, which cover most of these options.
void add_own_fields(Fields& f, FinetuneOptions& o) {
  f.add("--model", o.model, "A folder, a hub name, a GGUF file or a program (default: the adapter's base)")
      .path_like();
  add_finetuning_source_fields(f, o.sources);
  add_prompt_style_field(f, o.prompt_style).for_trainer();
  add_method_fields(f, o.method, o.lora);
  add_quantize_field(f, o.quantize, "Quantize the frozen weight matrices (QLoRA)")
      .resume(Resume::must_match)
      .for_trainer();
  add_start_fields(f, o.start);
  f.add_check([&f, &o] {
    for (const Field& field : f) {
      if (field.origin != Origin::unset) o.given.insert(field.name);
    }
  });
}

void add_source_fields(Fields& f, PretrainingSources& s) {
  const std::string weighted = "[WEIGHT] PATH";
  f.group("Data");
  f.add_list("--data", &s.data, weighted,
             "Text files, rows (JSONL, CSV, Parquet) with a document in each, or corpora (required)")
      .path_like();
  f.add_list("--val-data", &s.validation, weighted, "Data to report a validation loss on").path_like();
  f.add_list("--test-data", &s.test, weighted, "Data that is scored once, at the end").path_like();
  f.add("--split", s.split, "Or split --data into training, validation and test, such as 98,1,1");
  f.add("--val-split", s.validation_share, kBelowOne, "Or hold out this fraction of --data, from its end");
  f.add("--val-sequences", s.validation_sequences, kPositive,
        "The most sequences to score in validation and test (default: all of a text, 256 of a corpus)");
  f.add("--text-key", s.text_key, "The key of a row's text");
  add_encoding_field(f, s.encoding);
  f.add("--seq", s.sequence_length, kSize, "Sequence length, in tokens");
}

void add_shape_fields(Fields& f, Shape& s) {
  const auto transformer_only = [&s](Field& field) {
    field.only_if([&s] { return s.arch != "lstm"; }, "with --arch lstm");
  };
  f.group(kShapeSizes);
  f.choice("--arch", s.arch, {{"llama", "llama"}, {"gpt", "gpt"}, {"lstm", "lstm"}},
           "The architecture, which decides the parts (default: llama)");
  f.add("--layers", s.layers, {1, 4096}, "Number of layers");
  f.add("--hidden", s.hidden, {1, 1 << 20}, "Hidden size");
  transformer_only(f.add("--heads", s.heads, kSize, "Attention heads (default: heads of size 64)"));
  transformer_only(
      f.add("--kv-heads", s.kv_heads, kSize, "Key and value heads, for GQA (default: as many as --heads)"));
  transformer_only(
      f.add("--head-width", s.head_width, {1, 4096}, "Head dimension (default: --hidden / --heads)"));
  transformer_only(f.add("--ffn", s.ffn, kSize,
                         "Feed-forward size (default: 8/3 of --hidden if gated, else 4 times --hidden)"));
  f.add("--vocab-size", s.vocabulary, kSize, "Vocabulary size (default: the tokenizer's, or the corpus's)");
  transformer_only(
      f.add("--max-positions", s.context_length, kSize, "The longest sequence (default: --seq)"));

  const Fields::Choices<bool> answers{{"no", false}, {"yes", true}};
  f.group(kShapeParts);
  transformer_only(f.choice("--norm", s.norm, {{"rmsnorm", NormKind::rms}, {"layernorm", NormKind::layer}},
                            "Normalization: rmsnorm / layernorm"));
  transformer_only(f.add("--norm-eps", s.norm_epsilon, kAboveZero, "Added to the variance in each norm"));
  transformer_only(f.choice("--activation", s.activation,
                            Fields::Choices<ActivationOp>{{"swiglu", {Activation::silu, true}},
                                                          {"geglu", {Activation::gelu, true}},
                                                          {"reglu", {Activation::relu, true}},
                                                          {"gelu-tanh", {Activation::gelu_tanh}},
                                                          {"gelu", {Activation::gelu}},
                                                          {"relu", {Activation::relu}},
                                                          {"silu", {Activation::silu}}},
                            "Feed-forward activation: swiglu / gelu-tanh"));
  transformer_only(
      f.choice("--positions", s.positions,
               {{"rope", Positions::rope}, {"learned", Positions::learned}, {"none", Positions::none}},
               "Position encoding: rope / learned"));
  transformer_only(f.add("--rope-base", s.rope_theta, {1, 1e15}, "RoPE's theta"));
  transformer_only(f.add("--rope-share", s.rope_share, {kAboveZero.least, 1},
                         "The fraction of each head that RoPE rotates"));
  transformer_only(f.choice("--biases", s.biases, answers, "Biases in the linear layers: no / yes", "yes"));
  transformer_only(f.choice("--tied-head", s.tied, answers,
                            "Tie the output head to the token embedding (default: yes)", "yes"));
  f.add("--dropout", s.dropout, kBelowOne, "Dropout on the embeddings and residual branches (default: 0)");
  transformer_only(f.add("--attention-dropout", s.attention_dropout, kBelowOne,
                         "Dropout on the attention probabilities (default: 0)"));
  transformer_only(f.add("--init-std", s.init_std, kAboveZero, "Standard deviation of the initial weights"));
}

void add_own_fields(Fields& f, PretrainOptions& o, Shape& shape) {
  add_source_fields(f, o.sources);
  f.add("--tokenizer", o.tokenizer,
        "A file, a folder, a hub name or 'bytes' (default: the model's; bytes for text; none for a corpus)")
      .path_like();
  f.group("Model (Megatron's flags work too: see docs/megatron.md)");
  f.add("--model", o.model, "Continue from this folder or hub name").path_like();
  add_start_fields(f, o.start);
  f.add("--shape", o.preset,
        "Or start from a preset, such as llama-135m, or a config.json; or give --arch and its sizes")
      .path_like();
  add_shape_fields(f, shape);
  f.add_check([&f, &o, &shape] {
    for (const Field& field : f) {
      if (field.origin == Origin::unset || (field.group != kShapeSizes && field.group != kShapeParts))
        continue;
      if (!o.model.empty() || !o.preset.empty() || !o.start.adapter.empty()) {
        fail_input("describe the model in one way: {} says what it is, so leave out {}.",
                   !o.model.empty()   ? "--model"
                   : o.preset.empty() ? "--adapter"
                                      : "--shape",
                   field.given_as);
      }
      o.shape = shape;
    }
  });
}

}  // namespace

void add_finetune_fields(Fields& f, FinetuneOptions& o) {
  add_own_fields(f, o);
  add_run_fields(f, o.run, "2e-4 for lora, 2e-5 for full, 3e-3 for adapter, 1e-3 for adapter-v2");
}

void add_finetune_fields(Fields& f, FinetuneOptions& o, const std::string& default_rate) {
  add_own_fields(f, o);
  add_run_fields(f, o.run, default_rate);
  f.find("--warmup")->help = "Steps of linear warm-up (default: 0)";
  if (o.run.train.decay == Decay::linear)
    f.find("--schedule")->help = "Learning-rate decay after the warm-up (default: linear)";
}

void add_pretrain_fields(Fields& f, PretrainOptions& o, Shape& shape) {
  add_own_fields(f, o, shape);
  add_run_fields(f, o.run, "1e-3, or 1e-4 with --model");
}

Settings job_settings(FinetuneOptions options, const AdapterExtras& extras) {
  Fields fields;
  add_own_fields(fields, options);
  return with_start_settings(fields.settings(), options.start, extras);
}

Settings job_settings(PretrainOptions options, const AdapterExtras& extras) {
  Fields fields;
  Shape shape = options.shape.value_or(Shape{});
  add_own_fields(fields, options, shape);
  return with_start_settings(fields.settings(), options.start, extras);
}

}  // namespace lathe
