#pragma once

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <utility>

#include "bindings.h"
#include "lathe/lathe.h"

// From Python's values to those of the C++ interface.
namespace lathe::python {

[[noreturn]] inline void refuse_type(const std::string& subject, nb::handle value) {
  throw nb::type_error((subject + " " + std::string(nb::repr(value).c_str()).substr(0, 80)).c_str());
}

// Keyword arguments. None, like no argument, leaves a field at its default.
class Keywords {
 public:
  explicit Keywords(const nb::dict& given) { left_.update(given); }

  template <class T>
  void read(const char* name, T& field) {
    const nb::object value = left_.attr("pop")(name, nb::none());
    if (!value.is_none() && !nb::try_cast(value, field)) refuse_type(std::string(name) + " cannot be", value);
  }

  void refuse_the_rest() const {
    for (const nb::handle name : left_.keys()) refuse_type("unexpected keyword argument", name);
  }

 private:
  nb::dict left_;
};

inline void read_into(Keywords& k, api::Hardware& o) {
  k.read("device", o.device);
  k.read("dtype", o.dtype);
  k.read("threads", o.threads);
}

// For an option that is a name or a path.
inline void read_name(Keywords& k, const char* key, std::string& name) {
  std::filesystem::path path;
  k.read(key, path);
  name = path.string();
}

inline void read_into(Keywords& k, api::Loading& o) {
  read_name(k, "adapter", o.adapter);
  read_name(k, "prompt_style", o.prompt_style);
  k.read("any_base", o.any_base);
  k.read("quantize", o.quantize);
}

inline void read_into(Keywords& k, api::Sampling& o) {
  k.read("n", o.n);
  k.read("max_new_tokens", o.max_new_tokens);
  k.read("temperature", o.temperature);
  k.read("top_k", o.top_k);
  k.read("top_p", o.top_p);
  k.read("min_p", o.min_p);
  k.read("repetition_penalty", o.repetition_penalty);
  k.read("presence_penalty", o.presence_penalty);
  k.read("frequency_penalty", o.frequency_penalty);
  k.read("stop", o.stop);
  k.read("ignore_eos", o.ignore_eos);
  k.read("seed", o.seed);
  k.read("logprobs", o.logprobs);
  k.read("batch", o.batch);
}

inline void read_into(Keywords& k, api::CacheSize& o) {
  k.read("sequences", o.sequences);
  k.read("length", o.length);
}

inline void read_into(Keywords& k, api::Training& o) {
  k.read("method", o.method);
  k.read("lora_rank", o.lora_rank);
  k.read("lora_alpha", o.lora_alpha);
  k.read("lora_dropout", o.lora_dropout);
  k.read("lora_targets", o.lora_targets);
  k.read("lr", o.lr);
  k.read("weight_decay", o.weight_decay);
  k.read("clip", o.clip);
  k.read("max_length", o.max_length);
  k.read("seed", o.seed);
  k.read("quantize", o.quantize);
  read_name(k, "prompt_style", o.prompt_style);
}

inline void read_into(Keywords& k, api::Finetuning& o) {
  k.read("data", o.data);
  k.read("out", o.out);
  k.read("val_data", o.val_data);
  k.read("prompt_key", o.prompt_key);
  k.read("completion_key", o.completion_key);
  k.read("text_key", o.text_key);
  k.read("steps", o.steps);
  k.read("epochs", o.epochs);
  k.read("batch", o.batch);
  k.read("warmup", o.warmup);
  k.read("schedule", o.schedule);
  k.read("overwrite", o.overwrite);
}

// Shares the keywords out among `groups`.
template <class... Groups>
void read_keywords(const nb::dict& given, Groups&... groups) {
  Keywords keywords(given);
  (read_into(keywords, groups), ...);
  keywords.refuse_the_rest();
}

// A list of ints, or an array that DLPack can hand over.
inline api::Tokens tokens_of(nb::handle value) {
  api::Tokens tokens;
  const auto copy_array = [&]<class T>(T) {
    nb::ndarray<const T, nb::ndim<1>, nb::device::cpu> array;
    if (!nb::try_cast(value, array, false)) return false;
    for (size_t i = 0; i < array.shape(0); ++i) {
      if (!std::in_range<int32_t>(array(i)))
        throw InputError(std::to_string(array(i)) + " is not a token id.");
      tokens.push_back(static_cast<int32_t>(array(i)));
    }
    return true;
  };
  if (nb::hasattr(value, "__dlpack__") ? copy_array(int64_t{}) || copy_array(int32_t{})
                                       : nb::try_cast(value, tokens))
    return tokens;
  refuse_type("token ids are a list of ints, or a one-dimensional int32 or int64 array on the CPU, not",
              value);
}

inline std::vector<api::Tokens> each_as_tokens(const nb::list& values) {
  std::vector<api::Tokens> all;
  for (const nb::handle value : values) all.push_back(tokens_of(value));
  return all;
}

}  // namespace lathe::python
