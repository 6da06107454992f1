#include "train/jobs/distill.h"

#include <memory>
#include <utility>

#include "checkpoints/load.h"
#include "core/error.h"
#include "core/progress.h"
#include "graph/passes/quantize.h"
#include "graph/passes/teacher.h"
#include "text/tokenizer/same_tokens.h"
#include "train/jobs/fields.h"
#include "train/rl/distill_steps.h"

namespace lathe {
namespace {

void add_own_distill_fields(Fields& f, DistillOptions& o) {
  f.group("Distillation");
  f.add("--teacher", o.teacher, "The model to learn from, which must have the same vocabulary").path_like();
  f.choice("--quantize-teacher", o.quantize_teacher, quantization_names(),
           "Quantize the teacher's weight matrices")
      .unset_as("off")
      .resume(Resume::must_match);
  f.choice("--answers", o.on_given_answers, Fields::Choices<bool>{{"sampled", false}, {"given", true}},
           "Train on the student's own samples, or on the rows' answers and texts (default: sampled)")
      .resume(Resume::must_match);
  f.add("--beta", o.beta, kShare,
        "0 is the forward KL, 1 the reverse KL, and between them is Jensen-Shannon (default: 1)")
      .resume(Resume::must_match);
  const auto earlier = f.end() - f.begin();
  add_rollout_fields(f, o.rollouts);
  for (auto field = f.begin() + earlier; field != f.end(); ++field) {
    if (field->name == "--temperature") {
      field->help = "Divides both models' logits in the loss, and the student's in sampling";
    } else if (!field->applies) {
      field->only_if([&o] { return !o.on_given_answers; }, "with --answers given");
    }
  }
}

void check_same_vocabulary(const Model& student, const Model& teacher) {
  constexpr const char* kRemedy =
      "Choose a teacher with the student's vocabulary, or fine-tune on text that the teacher generated.";
  if (student.architecture.vocabulary() != teacher.architecture.vocabulary()) {
    fail_input("--teacher {} has {} tokens, but the student has {}. {}", teacher.name,
               teacher.architecture.vocabulary(), student.architecture.vocabulary(), kRemedy);
  }
  const Tokenizer *own = student.text.tokenizer.get(), *theirs = teacher.text.tokenizer.get();
  if (const std::optional<TokenId> id = first_differing_token(own, theirs)) {
    fail_input("--teacher {} has another tokenizer: token {} is {:?} there, and {:?} in the student. {}",
               teacher.name, *id, theirs->decode({&*id, 1}), own->decode({&*id, 1}), kRemedy);
  }
}

JobData given_answers(const Model& model, const FinetuneOptions& o, DeviceContext& device) {
  FinetuningData loaded = load_finetuning_data(o.sources, model, o.run, device);
  return {std::move(loaded.data), std::move(loaded.summary), {}, loaded.examples};
}

JobData sampled_answers(const Model& model, const FinetuneOptions& o, const RolloutOptions& rollouts,
                        DeviceContext& device) {
  const auto prompts =
      std::make_shared<const PromptSet>(load_prompts(o.sources, model, o.run, device.threads));
  const RolloutPlan plan(model, device, rollouts, o.run, prompts->longest);
  const auto start = [prompts, plan, out = o.run.out](const RunContext& context) {
    const auto steps = std::make_shared<DistillSteps>(*prompts, plan, out, context);
    return RunningObjective{{[steps](int64_t step) { return steps->batch_for(step); }, /*on_policy=*/true},
                            [steps](int64_t) { return steps->validate(); }};
  };
  const std::string& held_out = prompts->validation_identity;
  JobData job{.summary = prompts->summary + fmt::format("rollouts: {} of up to {} tokens for each prompt\n",
                                                        rollouts.samples, rollouts.sampling.max_new_tokens)};
  job.data.size = std::ssize(prompts->training);
  job.data.longest = plan.longest();
  job.trains_on_samples = true;
  job.data.identity = prompts->identity;
  job.data.objective =
      ObjectiveSetup{.needs = {.examples_per_row = rollouts.samples, .shares_prompts = rollouts.samples > 1},
                     .beside = plan,
                     .validation_identity =
                         held_out.empty() ? "" : fmt::format("{} {}", held_out, rollouts.validation_samples),
                     .start = start};
  return job;
}

}  // namespace

void add_distill_fields(Fields& f, DistillOptions& o) {
  add_finetune_fields(f, o.tuning, kPostTrainingRates);
  // The fields that a job on prompts has no use for.
  FinetuneOptions unused;
  Fields of_prompts;
  add_finetune_fields(of_prompts, unused, kPostTrainingRates);
  fit_fields_to_prompts(of_prompts);
  for (Field& field : f) {
    if (of_prompts.find(field.name) || field.applies) continue;
    field.only_if([&o] { return o.on_given_answers; }, "without --answers given");
  }
  f.find("--data")->help = "Files or folders of prompts, or with --answers given of examples";
  add_own_distill_fields(f, o);
}

RunResult distill(DeviceContext& device, DistillOptions options) {
  if (options.teacher.empty()) fail_input("name the model to learn from with --teacher.");
  if (device.mesh.tensor().size() > 1)
    fail_input(
        "distill cannot run with --tensor-parallel, as its loss needs the whole vocabulary. Use --zero 3.");
  refuse_pipeline(device, "distill", "its loss needs the layers of two models", "--zero 3");
  constexpr double kColdest = 1e-3;
  const double temperature = options.rollouts.sampling.temperature.value_or(1);
  if (temperature < kColdest)
    fail_input("--temperature {} leaves no distribution to learn. Give at least {}.", temperature, kColdest);

  Model teacher;
  const auto load = [&](const Model& student, const FinetuneOptions& o) {
    teacher = load_model(options.teacher, ModelFiles::tokenizer);
    check_input_model(teacher.name, o.run.out);
    check_same_vocabulary(student, teacher);
    JobData job = options.on_given_answers ? given_answers(student, o, device)
                                           : sampled_answers(student, o, options.rollouts, device);
    if (job.data.longest > teacher.architecture.position_limit()) {
      fail_input("--teacher {} has only {} positions, and an example may take {}. Lower --max-length{}.",
                 teacher.name, teacher.architecture.position_limit(), job.data.longest,
                 options.on_given_answers ? "" : " or --max-new-tokens");
    }
    job.summary += fmt::format("teacher: {}, {} parameters, which the next line includes\n", teacher.name,
                               format_count(teacher.parameter_count()));
    Fields fields;
    add_own_distill_fields(fields, options);
    job.settings = fields.settings();
    return job;
  };
  const auto add_teacher = [&](Model student) {
    load_weights(teacher);
    if (options.quantize_teacher) quantize(teacher.graph(), *options.quantize_teacher);
    const Divergence divergence{static_cast<float>(options.beta), static_cast<float>(temperature)};
    student.graph() = with_teacher(std::move(student.graph()), teacher.graph(), divergence);
    for (const auto& [name, tensor] : teacher.tensors)
      student.tensors.emplace(std::string(kTeacherPrefix) + name, tensor);
    return student;
  };
  return run_tuning_job(device, options.tuning, {load, post_training_rate, add_teacher});
}

}  // namespace lathe
