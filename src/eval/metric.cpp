#include "eval/metric.h"

#include "core/error.h"

namespace lathe {

void add_metric_fields(Fields& f, MetricOptions& o, const std::string& prefix, const std::string& help) {
  const auto samples = [&o] { return generates(o.kind); };
  const auto chooses = [&o] { return o.kind == Metric::choice; };
  const std::string unless_samples = fmt::format("without {}metric exact or number", prefix),
                    unless_chooses = fmt::format("without {}metric choice", prefix);
  f.choice(prefix + "metric", o.kind,
           {{"loss", Metric::loss},
            {"exact", Metric::exact},
            {"number", Metric::number},
            {"choice", Metric::choice}},
           help);
  f.add(prefix + "max-new-tokens", o.max_new_tokens, kSize,
        "The most tokens in an answer (default: by the longest reference)")
      .only_if(samples, unless_samples);
  f.add(prefix + "stop", o.stop, "End an answer before this text; may be repeated")
      .only_if(samples, unless_samples);
  f.add_words(
       prefix + "choices-key", o.choice_keys,
       "The key of a row's list of choices, or a key for each (default: choices, options, endings or A,B...)")
      .only_if(chooses, unless_chooses);
  f.add_words(prefix + "choices", o.labels, "Or a classifier's labels (default: the distinct answers)")
      .only_if(chooses, unless_chooses);
  f.add_check([&o, prefix] {
    if (!o.choice_keys.empty() && !o.labels.empty())
      fail_input("give {0}choices-key or {0}choices, not both.", prefix);
  });
}

}  // namespace lathe
