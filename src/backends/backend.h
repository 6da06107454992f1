#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/tensor.h"
#include "dist/communicator.h"
#include "ops/nn/heads.h"
#include "ops/op.h"
#include "ops/weights.h"

namespace lathe {

// What a program was planned for, beyond the row counts of its operands.
struct Limits {
  int64_t sequence_length = 0;  // cached tokens included
};

struct Launch {
  void* workspace = nullptr;  // at least workspace_bytes() at the program's capacity
  Limits limits;
  // The program's capacity, which vendor plans are made for. 0 stands for the operands' own counts.
  int64_t max_tokens = 0;
  int64_t max_sequences = 0;
};

// One step of a program, bound to memory.
struct Instruction {
  const Op* op = nullptr;
  std::vector<Tensor> operands;
  Launch launch;
  uint32_t last_uses = 0;  // bit i is set if nothing needs operand i afterwards
};

// One device, one stream of work on it, and a kernel for every op. Calls take effect in order, but may return
// before they have run: only download() and synchronize() wait. Device memory is not for the host to touch.
class Backend {
 public:
  using Memory = std::shared_ptr<void>;

  virtual ~Backend() = default;

  virtual std::string name() const = 0;
  // Such as "cpu (avx2, 8 threads)".
  virtual std::string description() const = 0;

  // The faster of f32 and bf16 on this device.
  virtual DType default_compute_dtype() const = 0;
  // Throws InputError if the device does not support that compute dtype.
  virtual DType activation_type(DType compute_dtype) const = 0;
  virtual DType cache_type(const Heads&, DType compute_dtype) const { return activation_type(compute_dtype); }
  // How kernels want a weight that is stored as `stored`. They also take its plain layout in the same type.
  virtual Form weight_form(WeightUse use, DType stored, DType compute_dtype) const = 0;
  virtual int64_t weight_bytes(int64_t rows, int64_t cols, Form form) const = 0;
  // The fewest tokens in a micro-batch that keep the device busy.
  virtual int64_t full_speed_tokens() const = 0;
  // Matmul FLOP/s, by the device's data sheet. 0 if unknown.
  virtual double peak_flops(DType /*compute_dtype*/) const { return 0; }

  virtual int64_t available_memory() const = 0;
  // Zeroed and aligned to 256 bytes.
  virtual Memory allocate(int64_t bytes) = 0;
  // True if device memory is host memory and calls finish before they return, so staging copies can be
  // skipped.
  virtual bool is_host() const = 0;
  // `from` may be reused as soon as this returns.
  virtual void upload(void* to, const void* from, int64_t bytes) = 0;
  virtual void download(void* to, const void* from, int64_t bytes) = 0;
  virtual void copy(void* to, const void* from, int64_t bytes) = 0;
  virtual void zero(void* memory, int64_t bytes) = 0;
  virtual void synchronize() = 0;

  // Called while compiling. Operands have their capacity as row count, and a pointer only shows that one is
  // present.
  virtual int64_t workspace_bytes(const Op& op, std::span<const Tensor> operands,
                                  const Limits& limits) const = 0;
  virtual void launch(const Op& op, std::span<const Tensor> operands, const Launch& launch) = 0;

  // Announces a program, so that slow planning can go on while the weights load.
  virtual void prepare(std::span<const Instruction> /*program*/) {}
  // Whether record() is supported.
  virtual bool can_record() const { return false; }
  // Graph capture: runs nothing, but returns a call that replays all of `program` on the same memory. The
  // program may not write weights or indices, and operands past their last use may be left unwritten.
  virtual std::function<void()> record(std::span<const Instruction> /*program*/) { return {}; }

  // Joins the same kind of device on the other ranks. Every rank calls it.
  virtual std::unique_ptr<Communicator> connect(Ranks& ranks) { return connect_hosts(ranks); }

  // Records a timing event on the stream.
  virtual void mark_time() = 0;
  // Waits, then gives the marks since the last call, in seconds since the backend was opened.
  virtual std::vector<double> take_times() = 0;

  template <class Kind>
  void run(const Kind& op, const Args<Kind>& operands, const Launch& how = {}) {
    launch(op, as_list<Kind, Tensor>(operands), how);
  }
};

}  // namespace lathe
