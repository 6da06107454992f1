#pragma once

#include <functional>
#include <optional>
#include <string>

#include "graph/flops.h"
#include "runtime/cache/cache_plan.h"
#include "runtime/device_context.h"
#include "runtime/memory_plan.h"
#include "train/options.h"

namespace lathe {

// The devices to plan for, each like the one at hand.
struct Cluster {
  int64_t ranks = 1;
  Parallelism parallelism = {};
  std::optional<int64_t> usable_memory = {};  // of each; default: that of the device at hand
};

// One stage of a pipeline, on the tensor rank that has the largest part of it.
struct StagePlan {
  int64_t blocks = 0;
  MemoryPlan memory;
  Flops flops;
  int64_t bytes_sent = 0;                    // to its neighbours, for a full micro-batch
  int64_t tensor_bytes = 0, data_bytes = 0;  // to those groups, likewise
  // Once in a step, to the data group and to the other stage that holds a tied embedding.
  int64_t data_bytes_each_step = 0, tied_bytes = 0;
};

// The programs are this rank's. The rest is the same on all ranks.
struct TrainPlan {
  Program program;
  std::optional<Program> validation, reference;  // both score
  MemoryPlan memory;                             // of the rank that needs most
  int64_t usable_memory = 0;                     // on the rank that has least
  int64_t cache_budget = 0;                      // see SideProgram
  std::vector<StagePlan> stages = {};

  // For this rank's Session.
  const std::vector<Parameter>& parameters() const {
    return (reference ? *reference : program).graph.parameters;
  }

  bool fits() const { return memory.total() <= usable_memory; }

  // The token budget, recomputation and sharding, in words.
  std::string summary() const;
};

// A program that will run between steps, and the size of its KV cache.
struct SideProgram {
  Program program;
  CacheCapacity cache;
  // In place of `cache`, for one whose size follows the memory that is left: what it takes, with any draft
  // model, if it is allowed `budget` bytes. It has a least size, which may be more.
  std::function<int64_t(int64_t budget)> bytes_within = {};
};
using PlanBeside = std::function<SideProgram(const CompileOptions& training, const Backend& backend)>;

// What an objective asks of the plan. The defaults are those of cross-entropy.
struct ObjectiveNeeds {
  int64_t examples_per_row = 1;  // a step has up to this many times TrainOptions::batch
  int64_t longest_group = 0;     // the most rows of a group that has to stay in one micro-batch
  bool shares_prompts = false;   // its batches have groups
  bool weighs_tokens = false;    // it sets the tokens' weights between the forward and the backward pass
  double temperature = 1;        // divides the logits
  bool trains_groups = true;     // otherwise only the reference's batches have them
};

// Chooses the fastest token budget, activation checkpointing and ZeRO stage that fit the device, or else the
// leanest. `longest` is the most rows that an example takes. It plans for the device's mesh, or for the first
// rank of `cluster`, and takes that rank's part of the whole `graph`. It leaves room for what `beside` gives,
// and for scoring with `reference`, if there is one. Allocates nothing.
TrainPlan plan_training(const Graph& graph, const DeviceContext& device, const TrainOptions& options,
                        int64_t longest, bool validates, const std::optional<Cluster>& cluster = {},
                        const PlanBeside& beside = {}, const ObjectiveNeeds& needs = {},
                        const Graph* reference = nullptr);

// Throws InputError if the device's mesh has a pipeline, which `what` cannot use.
void refuse_pipeline(const DeviceContext& device, std::string_view what, std::string_view reason,
                     std::string_view instead = "--tensor-parallel or --zero 3");

// Throws InputError with the bytes needed and the flags that would help.
void require_fit(const TrainPlan& plan, const DeviceContext& device);

}  // namespace lathe
