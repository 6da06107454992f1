#include "runtime/executor.h"

#include <algorithm>

#include "core/error.h"

namespace lathe {
namespace {

template <class T>
std::span<const std::byte> bytes_of(const std::vector<T>& values) {
  return std::as_bytes(std::span(values));
}

std::span<const std::byte> field_of(const Batch& batch, Input input, const std::vector<float>& weights,
                                    std::vector<float>& scales, const OwnIds& own_ids) {
  switch (input) {
    case Input::ids: return bytes_of(batch.ids);
    case Input::positions: return bytes_of(batch.positions);
    case Input::row_keys: return bytes_of(batch.row_keys);
    case Input::offsets: return bytes_of(batch.offsets);
    case Input::scored_rows: return bytes_of(batch.scored_rows);
    case Input::targets: return bytes_of(batch.targets);
    case Input::page_offsets: return bytes_of(batch.page_offsets);
    case Input::pages: return bytes_of(batch.pages);
    case Input::window_offsets: return bytes_of(batch.window_offsets);
    case Input::state_slots: return bytes_of(batch.state_slots);
    case Input::prompts: return bytes_of(batch.prompts);
    case Input::weights: return bytes_of(weights);
    case Input::own_ids: return bytes_of(own_ids.rows);
    case Input::own_id_mask: return bytes_of(own_ids.mask);
    case Input::loss_scale:
    case Input::unweighted_scale:
    case Input::balance_scale: break;
  }
  const bool has_own_scale = input == Input::balance_scale && batch.balance_scale;
  scales.assign(weights.size(), has_own_scale ? *batch.balance_scale : batch.loss_scale);
  if (!has_own_scale && input != Input::unweighted_scale) {
    for (size_t i = 0; i < weights.size(); ++i) scales[i] *= weights[i];
  }
  return bytes_of(scales);
}

int64_t input_bytes(int64_t rows) { return round_up(4 * std::max<int64_t>(rows, 1), 16); }

// Decoding steps are padded to a multiple of this many rows, so that nearby sizes share a recording. Smaller
// steps are not, because a padding row would cost too much.
constexpr int64_t kStepBucket = 8;

// Without workspaces, which follow the arena, and with empty operands, which each run sizes.
std::vector<Instruction> list_instructions(const Program& program) {
  const Graph& graph = program.graph;
  const CompileOptions& options = program.options;
  std::vector<Instruction> instructions(graph.nodes.size());
  std::vector<bool> needed(graph.values.size());
  if (graph.output) needed[graph.output.id] = true;
  for (size_t i = graph.nodes.size(); i-- > 0;) {
    const Node& node = graph.nodes[i];
    instructions[i] = {&node.op,
                       std::vector<Tensor>(node.operands.size()),
                       {nullptr, options.limits, options.capacity.tokens, options.capacity.sequences}};
    for (size_t k = 0; k < node.operands.size(); ++k) {
      const Value value = node.operands[k];
      if (value && graph[value].storage == Storage::temporary && !needed[value.id])
        instructions[i].last_uses |= 1u << k;
    }
    node.each_operand([&](Value value, Access) { needed[value.id] = true; });
  }
  return instructions;
}

}  // namespace

Executor::Executor(Program program, ParameterStore& store, Arena& arena, Trace* trace,
                   std::span<const Tensor> caches, Communicator* tensor_group)
    : program_(std::move(program)),
      store_(store),
      backend_(store.backend()),
      arena_(arena),
      trace_(trace),
      tensors_(program_.graph.values.size()),
      counts_(program_.options.capacity) {
  const Graph& graph = program_.graph;
  if (tensor_group) tensor_group_.emplace(backend_, *tensor_group, graph.tensor);
  store_.provide_for(program_);
  loss_sum_ = backend_.allocate(2 * sizeof(float));  // by Loss
  std::vector<bool> bound(graph.values.size());
  for (const Node& node : graph.nodes) {
    node.each_operand([&](Value value, Access) {
      if (!bound[value.id]) tensors_[value.id] = bind(value, caches);
      bound[value.id] = true;
    });
  }
  // The inputs lie end to end and go up in one copy. The page list comes last, so that its length moves no
  // address that a recording holds.
  std::stable_partition(inputs_.begin(), inputs_.end(),
                        [&](Value value) { return graph[value].rows != Rows::page_entries; });
  int64_t bytes = 0;
  for (const Value value : inputs_) bytes += input_bytes(tensors_[value.id].rows);
  staged_inputs_.resize(bytes);
  input_memory_ = backend_.allocate(bytes);
  for (const Value value : inputs_) tensors_[value.id].data = input_memory_.get();

  instructions_ = list_instructions(program_);
  bind_to_arena();
  size_instructions();
  backend_.prepare(instructions_);
  Trace::record(trace_, "load_weights", "", [&] { store_.refresh(); });
}

Tensor Executor::bind(Value value, std::span<const Tensor> caches) {
  const ValueInfo& info = program_.graph[value];
  void* data = nullptr;
  switch (info.storage) {
    case Storage::parameter: return store_.tensor({info.index, info.form});
    case Storage::gradient: return store_.gradient(info.index);
    case Storage::cache: return caches[info.index];
    case Storage::loss_sum: data = static_cast<float*>(loss_sum_.get()) + info.index; break;
    case Storage::temporary: break;
    case Storage::input: inputs_.push_back(value); break;
  }
  return {data,
          info.row_count(program_.options.capacity),
          info.cols,
          info.cols,
          info.form.dtype,
          info.form.layout};
}

// The arena moves when it is resized for another program. Recordings hold addresses, so they are made again.
// What Backend::prepare() planned depends on shapes only, and stays valid.
void Executor::bind_to_arena() {
  if (arena_.size() < program_.arena_bytes) arena_.resize(program_.arena_bytes);
  std::byte* base = arena_.data();
  if (base == arena_address_) return;
  arena_address_ = base;
  for (size_t id = 0; id < tensors_.size(); ++id) {
    if (program_.graph.values[id].storage == Storage::temporary)
      tensors_[id].data = base + program_.offsets[id];
  }
  for (size_t i = 0; i < instructions_.size(); ++i)
    instructions_[i].launch.workspace = base + program_.workspaces[i];
  recordings_.clear();
}

RowCounts Executor::counts_of(const Batch& batch) const {
  const int64_t tokens = std::ssize(batch.ids);
  return {tokens, std::ssize(batch.offsets) - 1, std::ssize(batch.scored_rows), std::ssize(batch.pages),
          program_.graph.tensor.share_of(tokens).count};
}

void Executor::upload(const Batch& batch) {
  counts_ = counts_of(batch);
  if (tensor_group_) own_ids_.assign(batch.ids, program_.graph.own_vocabulary);
  int64_t bytes = 0;
  for (const Value value : inputs_) {
    const ValueInfo& info = program_.graph[value];
    const std::span<const std::byte> field =
        field_of(batch, static_cast<Input>(info.index), weights_, scales_, own_ids_);
    const int64_t rows = std::ssize(field) / 4;
    if (rows != info.row_count(counts_) || rows > tensors_[value.id].rows) {
      fail("executor: input {} has {} rows, where the batch implies {} and the program was planned for {}",
           info.index, rows, info.row_count(counts_), tensors_[value.id].rows);
    }
    std::copy(field.begin(), field.end(), staged_inputs_.begin() + bytes);
    tensors_[value.id].data = static_cast<std::byte*>(input_memory_.get()) + bytes;
    bytes += input_bytes(rows);
  }
  backend_.upload(input_memory_.get(), staged_inputs_.data(), bytes);
}

void Executor::size_instructions() {
  const Graph& graph = program_.graph;
  for (size_t i = 0; i < instructions_.size(); ++i) {
    for (size_t k = 0; k < instructions_[i].operands.size(); ++k) {
      const Value value = graph.nodes[i].operands[k];
      if (!value) continue;
      Tensor& operand = instructions_[i].operands[k] = tensors_[value.id];
      if (graph[value].rows != Rows::fixed) operand.rows = graph[value].row_count(counts_);
    }
  }
}

bool Executor::is_decoding_step(const Batch& batch) const {
  const size_t rows = batch.ids.size();
  // Under ZeRO-3 a step gathers weights from other ranks, which a recording cannot hold.
  if (program_.options.sharding.ranks > 1 && program_.options.sharding.stage == 3) return false;
  if (tensor_group_) return false;  // nor can it hold the tensor ranks' collectives
  // A CPU gains only where its ops are short, and it computes padding rows in full. Its trace shows each op.
  if (backend_.is_host() && (trace_ || std::ssize(batch.ids) > kStepBucket)) return false;
  return program_.options.purpose == Purpose::decode && rows > 0 && batch.offsets.size() == rows + 1 &&
         batch.scored_rows.size() == rows;
}

// The rows that pad the bucket belong to no sequence, and nobody reads their logits.
void Executor::replay(const Batch& batch) {
  const RowCounts& capacity = program_.options.capacity;
  const int64_t live = std::ssize(batch.ids),
                most = std::min({capacity.tokens, capacity.sequences, capacity.scored});
  const int64_t rows =
      live <= kStepBucket ? live : std::max(live, std::min(round_up(live, kStepBucket), most));
  Batch& step = padded_step_ = batch;
  for (auto row = static_cast<int32_t>(live); row < rows; ++row) {
    step.ids.push_back(0);
    step.positions.push_back(0);
    step.scored_rows.push_back(row);
    step.offsets.push_back(batch.offsets.back());
    step.page_offsets.push_back(batch.page_offsets.back());
    step.window_offsets.push_back(0);
    step.state_slots.push_back(0);
  }
  upload(step);
  std::function<void()>& recording = recordings_[rows];
  if (!recording) {
    size_instructions();
    recording = backend_.record(instructions_);
  }
  Trace::record(trace_, "decoding_step", "", recording);
}

void Executor::begin_run(const Batch& batch) {
  const CompileOptions& options = program_.options;
  if (!options.shares_prompts &&
      std::any_of(batch.prompts.begin(), batch.prompts.end(), [](int32_t prompt) { return prompt >= 0; }))
    fail("executor: the batch shares a prompt, and the program was not compiled for that");
  if (store_.is_stale()) {
    Trace::record(trace_, "refresh_weights", "",
                  [&] { options.purpose == Purpose::train ? store_.start_refresh() : store_.refresh(); });
  }
  bind_to_arena();
  arena_version_ = arena_.begin_run();
  scored_ = std::ssize(batch.scored_rows);
  batch.weights.empty() ? weights_.assign(scored_, 1)
                        : weights_.assign(batch.weights.begin(), batch.weights.end());
}

void Executor::run(const Batch& batch, bool ends_step, const Weigh& weigh) {
  begin_run(batch);
  if (backend_.can_record() && is_decoding_step(batch)) return replay(batch);
  upload(batch);
  size_instructions();
  const size_t end = instructions_.size();
  const size_t pause =
      weigh && program_.options.weighs_tokens ? program_.graph.producer_of(program_.graph.output) + 1 : end;
  launch(0, pause, ends_step);
  if (!weigh) return;
  std::vector<float> log_probs = scored_ > 0 ? read_output() : std::vector<float>();
  for (float& value : log_probs) value = -value;
  weigh(log_probs, weights_);
  if (pause == end) return;
  upload(batch);
  launch(pause, end, ends_step);
}

void Executor::launch(size_t begin, size_t end, bool ends_step) {
  int64_t received = 0, sent = 0;  // bytes of the messages between stages
  for (size_t i = begin; i < end; ++i) {
    const Instruction& step = instructions_[i];
    await_weights(program_.graph.nodes[i]);
    if (const auto* boundary = step.op->get_if<BoundaryOp>()) {
      cross_boundary(i, boundary->sends ? sent : received);
      continue;
    }
    const auto* move = step.op->get_if<ShardOp>();
    if (!move && counts_.tokens == 0) continue;
    Trace::record(trace_, name_of(*step.op), program_.graph.nodes[i].name, [&] {
      if (TensorGroup::runs(*step.op)) return tensor_group_->run(step);
      move ? store_.run(*move, by_name<ShardOp, Tensor>(step.operands), ends_step)
           : backend_.launch(*step.op, step.operands, step.launch);
    });
  }
  store_.refresh();  // of weights that only other programs read
}

// Even for an empty batch, so that all ranks start their gathers in the same order among other collectives.
void Executor::await_weights(const Node& node) {
  if (!store_.is_stale()) return;
  node.each_operand([&](Value value, Access) {
    const ValueInfo& info = program_.graph[value];
    if (info.storage == Storage::parameter && store_.is_arriving(info.index))
      Trace::record(trace_, "await_weights", node.name, [&] { store_.await(info.index); });
  });
}

Tensor Executor::output() const {
  if (arena_version_ != arena_.version())
    fail(
        "executor: there is no output. Read it after a run, before the session runs or binds another "
        "program.");
  return tensors_[program_.graph.output.id].row_range(0, scored_);
}

std::vector<float> Executor::read_output() const {
  std::vector<float> values(output().size());
  backend_.download(values.data(), output().data, output().size() * 4);
  return values;
}

double Executor::take_loss_sum(Loss loss) {
  float sum = 0, *total = static_cast<float*>(loss_sum_.get()) + static_cast<int>(loss);
  backend_.download(&sum, total, sizeof sum);
  backend_.zero(total, sizeof sum);
  return sum;
}

}  // namespace lathe
