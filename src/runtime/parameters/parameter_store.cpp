#include "runtime/parameters/parameter_store.h"

#include <algorithm>

#include "core/error.h"
#include "core/os/prefault.h"
#include "ops/parameters/derive.h"

namespace lathe {
namespace {

constexpr int64_t kAlignment = 256;

bool is_master(const Parameter& parameter, Form form, const Sharding& sharding) {
  return parameter.trained && form == Form{} && !sharding.splits(parameter);
}

Form form_of(const Tensor& tensor) { return {tensor.dtype, tensor.layout, tensor.formats}; }

}  // namespace

std::vector<ParameterForm> copies_read_by(const Program& program) {
  const Graph& graph = program.graph;
  std::vector<std::vector<Form>> seen(graph.parameters.size());
  std::vector<ParameterForm> copies;
  for (const Node& node : graph.nodes) {
    node.each_operand([&](Value value, Access) {
      const ValueInfo& info = graph[value];
      if (info.storage != Storage::parameter ||
          is_master(graph.parameters[info.index], info.form, program.options.sharding))
        return;
      std::vector<Form>& forms = seen[info.index];
      if (std::find(forms.begin(), forms.end(), info.form) != forms.end()) return;
      forms.push_back(info.form);
      copies.push_back({info.index, info.form});
    });
  }
  return copies;
}

// Buffers on the way from a source to the device, reused from one parameter to the next.
class ParameterStore::Staging {
 public:
  Staging(Backend& backend, const ParameterSource& source) : backend_(backend), source_(source) {}
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  void fill(const Parameter& parameter, const Tensor& to) { fill(parameter, {0, parameter.size()}, to); }

  void fill(const Parameter& parameter, const ElementRange& range, const Tensor& to) {
    if (range.count == 0) return;
    if (backend_.is_host() && range.count == parameter.size()) return source_(parameter, to.data);
    host_.resize(std::max<size_t>(host_.size(), bytes_of(parameter)));
    source_(parameter, host_.data());
    const int64_t element = size_of(parameter.source_type());
    backend_.upload(to.data, &host_[range.first * element], range.count * element);
  }

  Tensor hold(const Parameter& parameter) {
    if (bytes_of(parameter) > device_bytes_) {
      backend_.synchronize();
      device_ = nullptr;
      device_ = backend_.allocate(device_bytes_ = bytes_of(parameter));
    }
    const Tensor tensor =
        Tensor::dense(device_.get(), parameter.rows, parameter.cols, parameter.source_type());
    fill(parameter, tensor);
    return tensor;
  }

 private:
  static int64_t bytes_of(const Parameter& parameter) {
    return parameter.size() * size_of(parameter.source_type());
  }

  Backend& backend_;
  const ParameterSource& source_;
  std::vector<std::byte> host_;
  Backend::Memory device_;
  int64_t device_bytes_ = 0;
};

ParameterStore::ParameterStore(Backend& backend, std::vector<Parameter> parameters, ParameterSource source,
                               Ranks* ranks, int64_t stage)
    : backend_(backend),
      parameters_(std::move(parameters)),
      entries_(parameters_.size()),
      sharding_{ranks ? ranks->size() : 1, stage},
      shards_(sharding_.ranks > 1 ? std::make_unique<Shards>(backend, *ranks, parameters_.size()) : nullptr) {
  for (const bool vectors : {false, true}) {
    matrix_elements_ = trained_elements_;
    for (size_t i = 0; i < parameters_.size(); ++i) {
      if (!parameters_[i].trained || (parameters_[i].role == Parameter::Role::vector) != vectors) continue;
      entries_[i].offset = trained_elements_;
      trained_elements_ += sharding_.kept(parameters_[i]);
    }
  }
  masters_ = backend_.allocate(trained_elements_ * 4);
  load(std::move(source));
}

void ParameterStore::load(ParameterSource source) {
  source_ = std::move(source);
  ++version_;
  stale_ = true;
  Staging staging(backend_, source_);
  for (int32_t i = 0; i < std::ssize(parameters_); ++i) {
    const Parameter& parameter = parameters_[i];
    Entry& entry = entries_[i];
    entry.version = version_;
    if (sharding_.splits(parameter)) {
      if (!parameter.trained && !entry.frozen_shard)
        entry.frozen_shard = backend_.allocate(sharding_.shard_size(parameter) * size_of(parameter.stored));
      staging.fill(parameter, held_by(shards_->ranks().rank(), i), own_shard(i));
    } else if (parameter.trained) {
      staging.fill(parameter, part_of(masters_, i));
    }
  }
}

Tensor ParameterStore::update_trained() {
  ++version_;
  stale_ = true;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    if (parameters_[i].trained) entries_[i].version = version_;
  }
  return trained();
}

void ParameterStore::provide_for(const Program& program) {
  const Sharding& planned = program.options.sharding;
  if (planned.ranks != sharding_.ranks || (shards_ && planned.stage != sharding_.stage))
    fail("the program was compiled for another sharding than its store's");
  if (program.options.purpose == Purpose::train) gradients();
  std::vector<ParameterForm> missing = copies_read_by(program);
  std::erase_if(missing, [&](const ParameterForm& wanted) { return static_cast<bool>(tensor(wanted)); });
  const auto bytes_of = [&](const ParameterForm& copy) {
    const Parameter& parameter = parameters_[copy.parameter];
    return round_up(backend_.weight_bytes(parameter.rows, parameter.cols, copy.form), kAlignment);
  };
  int64_t bytes = 0;
  for (const ParameterForm& copy : missing) bytes += bytes_of(copy);
  // One block in running order, so that decoding reads memory from start to end.
  auto* next = static_cast<std::byte*>(copy_blocks_.emplace_back(backend_.allocate(bytes)).get());
  for (const ParameterForm& copy : missing) {
    const Parameter& parameter = parameters_[copy.parameter];
    entries_[copy.parameter].copies.push_back({{next, parameter.rows, parameter.cols, parameter.cols,
                                                copy.form.dtype, copy.form.layout, copy.form.formats}});
    next += bytes_of(copy);
  }
  provide_for_gathers();
  stale_ = true;
}

Tensor ParameterStore::tensor(const ParameterForm& wanted) const {
  if (is_master(parameters_[wanted.parameter], wanted.form, sharding_))
    return part_of(masters_, wanted.parameter);
  for (const Copy& copy : entries_[wanted.parameter].copies) {
    if (form_of(copy.tensor) == wanted.form) return copy.tensor;
  }
  return {};
}

void ParameterStore::refresh() {
  start_refresh();
  await(static_cast<int32_t>(parameters_.size()));
}

void ParameterStore::start_refresh() {
  if (!stale_) return;
  start_gathers();
  Staging staging(backend_, source_);
  for (int32_t i = 0; i < std::ssize(parameters_); ++i) {
    if (!sharding_.splits(parameters_[i])) refresh(i, staging);
  }
  stale_ = false;
}

void ParameterStore::refresh(int32_t index, Staging& staging) {
  const Parameter& parameter = parameters_[index];
  Entry& entry = entries_[index];
  // What the other copies are derived from: the master, a copy in the source's form, or a temporary one.
  Tensor origin = tensor({index, {parameter.source_type()}});
  for (Copy& copy : entry.copies) {
    if (copy.version == entry.version || copy.tensor.data != origin.data) continue;
    staging.fill(parameter, origin);
    copy.version = entry.version;
    ++refreshes_;
  }
  derive_copies(index, [&] { return origin ? origin : origin = staging.hold(parameter); });
}

void ParameterStore::derive_copies(int32_t index, const std::function<Tensor()>& origin) {
  Entry& entry = entries_[index];
  for (Copy& copy : entry.copies) {
    if (copy.version == entry.version) continue;
    if (copy.tensor.formats) {
      source_.write_blocks(parameters_[index], copy.tensor, backend_);
    } else {
      backend_.run(DeriveOp{}, {origin(), copy.tensor});
    }
    copy.version = entry.version;
    ++refreshes_;
  }
}

Tensor ParameterStore::gradients() {
  if (!gradients_) {
    gradients_ = backend_.allocate(trained_elements_ * 4);
    if (backend_.is_host()) prefault_in_background(gradients_, trained_elements_ * 4);
  }
  return Tensor::dense(gradients_.get(), 1, trained_elements_);
}

Tensor ParameterStore::gradient(int32_t index) {
  gradients();
  const Parameter& parameter = parameters_[index];
  if (!sharding_.splits(parameter)) return part_of(gradients_, index);
  Backend::Memory& whole = entries_[index].whole_gradient;
  if (!whole) whole = backend_.allocate(4 * sharding_.whole(parameter));
  return Tensor::dense(whole.get(), parameter.rows, parameter.cols);
}

Tensor ParameterStore::part_of(const Backend::Memory& flat, int32_t index) const {
  const Parameter& parameter = parameters_[index];
  if (!parameter.trained) fail("{} is frozen, so it has no master copy and no gradient", parameter.name());
  float* data = static_cast<float*>(flat.get()) + entries_[index].offset;
  if (!sharding_.splits(parameter)) return Tensor::dense(data, parameter.rows, parameter.cols);
  return Tensor::dense(data, sharding_.shard_size(parameter) / Sharding::kMultiple, Sharding::kMultiple);
}

std::vector<float> ParameterStore::read(int32_t index) const {
  const Parameter& parameter = parameters_[index];
  if (parameter.placement == Placement::elsewhere)
    fail("{} is on another stage of the pipeline", parameter.name());
  if (parameter.trained && sharding_.splits(parameter)) return read_split(index);
  std::vector<float> values(parameter.size());
  if (parameter.trained) {
    backend_.download(values.data(), part_of(masters_, index).data, parameter.size() * 4);
  } else {
    std::vector<std::byte> stored(parameter.size() * size_of(parameter.stored));
    source_(parameter, stored.data());
    convert(values.data(), DType::f32, stored.data(), parameter.stored, parameter.size());
  }
  return values;
}

std::vector<float> ParameterStore::read_gradient(int32_t index) {
  std::vector<float> values(parameters_[index].size());
  backend_.download(values.data(), gradient(index).data, std::ssize(values) * 4);
  return values;
}

}  // namespace lathe
