#include "backends/cpu/matmul/onednn.h"

#include <oneapi/dnnl/dnnl.h>

#include <array>
#include <cstring>
#include <map>
#include <string_view>
#include <vector>

#include "core/error.h"
#include "core/os/shared_library.h"

namespace lathe::cpu {
namespace {

// Opened on demand: linking its 40 MB would slow every start, on machines that never use it too.
const SharedLibrary& onednn() {
  static const SharedLibrary library({LATHE_ONEDNN_SONAME});
  return library;
}

#define LATHE_DNNL(name) LATHE_IMPORT(onednn(), name)

void check(dnnl_status_t status) {
  if (status != dnnl_success)
    fail("oneDNN failed with status {}. Set LATHE_PRODUCTS=own to do without it.", static_cast<int>(status));
}

template <class T>
using Owned = std::unique_ptr<T, dnnl_status_t (*)(T*)>;

template <class T, class Create, class... Args>
Owned<T> make(Create create, dnnl_status_t (*destroy)(T*), Args... args) {
  T* made = nullptr;
  check(create(&made, args...));
  return {made, destroy};
}

// The two major versions describe a matrix and a matmul differently. describe_matmul() gives null if oneDNN
// has no code for it.
#if DNNL_VERSION_MAJOR == 2

using MatrixDescriptor = std::unique_ptr<dnnl_memory_desc_t>;

MatrixDescriptor describe_matrix(const dnnl_dims_t size, dnnl_data_type_t type, dnnl_format_tag_t layout) {
  MatrixDescriptor matrix = std::make_unique<dnnl_memory_desc_t>();
  check(LATHE_DNNL(dnnl_memory_desc_init_by_tag)(matrix.get(), 2, size, type, layout));
  return matrix;
}

dnnl_primitive_desc_t describe_matmul(dnnl_engine_t engine, const MatrixDescriptor& a,
                                      const MatrixDescriptor& b, const MatrixDescriptor& c,
                                      dnnl_primitive_attr_t attributes) {
  dnnl_matmul_desc_t matmul;
  check(LATHE_DNNL(dnnl_matmul_desc_init)(&matmul, a.get(), b.get(), nullptr, c.get()));
  dnnl_primitive_desc_t found = nullptr;
  const dnnl_status_t status =
      LATHE_DNNL(dnnl_primitive_desc_create)(&found, &matmul, attributes, engine, nullptr);
  return status == dnnl_success ? found : nullptr;
}

#else

using MatrixDescriptor = Owned<dnnl_memory_desc>;

MatrixDescriptor describe_matrix(const dnnl_dims_t size, dnnl_data_type_t type, dnnl_format_tag_t layout) {
  return make(LATHE_DNNL(dnnl_memory_desc_create_with_tag), LATHE_DNNL(dnnl_memory_desc_destroy), 2, size,
              type, layout);
}

dnnl_primitive_desc_t describe_matmul(dnnl_engine_t engine, const MatrixDescriptor& a,
                                      const MatrixDescriptor& b, const MatrixDescriptor& c,
                                      dnnl_primitive_attr_t attributes) {
  dnnl_primitive_desc_t found = nullptr;
  const dnnl_status_t status = LATHE_DNNL(dnnl_matmul_primitive_desc_create)(&found, engine, a.get(), b.get(),
                                                                             nullptr, c.get(), attributes);
  return status == dnnl_success ? found : nullptr;
}

#endif

// Our pool does the threading, so OpenMP must not start threads of its own inside a task.
class SingleThreaded {
 public:
  SingleThreaded() {
    if (set_) set_(1);
  }
  ~SingleThreaded() {
    if (set_) set_(saved_);
  }

 private:
  struct Functions {
    int (*get)() = onednn().find<int()>("omp_get_max_threads");
    void (*set)(int) = onednn().find<void(int)>("omp_set_num_threads");
  };
  static const Functions& openmp() {
    static const Functions functions;
    return functions;
  }

  void (*const set_)(int) = openmp().set;
  const int saved_ = set_ ? openmp().get() : 1;
};

// A matmul of `rows` rows by one panel, with every size fixed. oneDNN's AMX code takes dense rows only.
class Primitive {
 public:
  Primitive(dnnl_engine_t engine, const MatmulArgs& p, int64_t rows, int64_t panel_width) {
    const bool bf16 = p.format == PanelFormat::bf16_dot;
    const dnnl_data_type_t type = bf16 ? dnnl_bf16 : dnnl_f32;
    const dnnl_dims_t a_size{rows, p.k}, b_size{p.k, panel_width}, c_size{rows, panel_width};
    const MatrixDescriptor a = describe_matrix(a_size, type, dnnl_ab);
    // 16 pairs of rows by 64 columns, block after block: exactly a bf16 panel of AVX-512's width.
    const MatrixDescriptor b = describe_matrix(b_size, type, bf16 ? dnnl_BA16a64b2a : dnnl_ab);
    const MatrixDescriptor c = describe_matrix(c_size, dnnl_f32, dnnl_ab);

    const auto attributes =
        make(LATHE_DNNL(dnnl_primitive_attr_create), LATHE_DNNL(dnnl_primitive_attr_destroy));
    check(LATHE_DNNL(dnnl_primitive_attr_set_scratchpad_mode)(attributes.get(), dnnl_scratchpad_mode_user));
    dnnl_primitive_desc_t found = describe_matmul(engine, a, b, c, attributes.get());
    if (found == nullptr) return;
    const Owned<dnnl_primitive_desc> description(found, LATHE_DNNL(dnnl_primitive_desc_destroy));
    const char* name = nullptr;
    check(
        LATHE_DNNL(dnnl_primitive_desc_query)(found, dnnl_query_impl_info_str, 0, static_cast<void*>(&name)));
    if (std::string_view(name).starts_with("ref")) return;  // plain loops

    primitive_ = make(LATHE_DNNL(dnnl_primitive_create), LATHE_DNNL(dnnl_primitive_destroy), found);
    const auto add_argument = [&](int role, const MatrixDescriptor::element_type* shape, void* data) {
      memories_.push_back(
          make(LATHE_DNNL(dnnl_memory_create), LATHE_DNNL(dnnl_memory_destroy), shape, engine, data));
      arguments_.push_back({role, memories_.back().get()});
    };
    add_argument(DNNL_ARG_SRC, a.get(), DNNL_MEMORY_NONE);
    add_argument(DNNL_ARG_WEIGHTS, b.get(), DNNL_MEMORY_NONE);
    add_argument(DNNL_ARG_DST, c.get(), DNNL_MEMORY_NONE);
    const auto* scratch = LATHE_DNNL(dnnl_primitive_desc_query_md)(found, dnnl_query_scratchpad_md, 0);
    if (scratch && LATHE_DNNL(dnnl_memory_desc_get_size)(scratch) > 0)
      add_argument(DNNL_ARG_SCRATCHPAD, scratch, DNNL_MEMORY_ALLOCATE);
  }

  // False if oneDNN has no fast code for this matmul.
  explicit operator bool() const { return primitive_ != nullptr; }

  void run(dnnl_stream_t stream, const std::array<const void*, 3>& operands) {
    for (size_t i = 0; i < operands.size(); ++i) {
      check(LATHE_DNNL(dnnl_memory_set_data_handle)(memories_[i].get(), const_cast<void*>(operands[i])));
    }
    check(LATHE_DNNL(dnnl_primitive_execute)(primitive_.get(), stream, static_cast<int>(arguments_.size()),
                                             arguments_.data()));
    check(LATHE_DNNL(dnnl_stream_wait)(stream));
  }

 private:
  Owned<dnnl_primitive> primitive_{nullptr, nullptr};
  std::vector<Owned<dnnl_memory>> memories_;
  std::vector<dnnl_exec_arg_t> arguments_;
};

class OneDnn final : public MatmulLibrary {
 public:
  OneDnn(const VectorKernels& simd, int threads)
      : simd_(simd),
        panel_width_(simd.panel_width),
        engine_(make(LATHE_DNNL(dnnl_engine_create), LATHE_DNNL(dnnl_engine_destroy), dnnl_cpu, size_t{0})) {
    for (int thread = 0; thread < threads; ++thread) {
      threads_.push_back({make(LATHE_DNNL(dnnl_stream_create), LATHE_DNNL(dnnl_stream_destroy), engine_.get(),
                               unsigned{dnnl_stream_default_flags})});
    }
  }

  int64_t matmul(const MatmulArgs& p, int thread) override {
    const bool fits = p.format == PanelFormat::f32 ||
                      (p.format == PanelFormat::bf16_dot && panel_width_ == 64 && p.k % 32 == 0);
    if (!fits || p.n % panel_width_ != 0 || p.m < kRowBlocks.back()) return 0;
    const SingleThreaded single;
    Thread& own = threads_[thread];
    int64_t row = 0;
    for (const int64_t rows : kRowBlocks) {
      const Key key{rows, p.k, static_cast<int64_t>(p.format)};
      Primitive& primitive =
          own.primitives.try_emplace(key, engine_.get(), p, rows, panel_width_).first->second;
      for (; primitive && row + rows <= p.m; row += rows) multiply_block(p, row, rows, primitive, own);
    }
    return row;
  }

 private:
  // Each new row count would cost a millisecond of code generation, so rows go in blocks of these sizes.
  static constexpr std::array<int64_t, 3> kRowBlocks{192, 64, 16};

  using Key = std::array<int64_t, 3>;
  struct Thread {
    Owned<dnnl_stream> stream;
    std::map<Key, Primitive> primitives;
    std::vector<uint32_t> left;
    std::vector<float> result;
  };

  void multiply_block(const MatmulArgs& p, int64_t first, int64_t rows, Primitive& primitive,
                      Thread& own) const {
    const int64_t words = p.format == PanelFormat::f32 ? p.k : p.k / 2;
    const uint32_t* a = static_cast<const uint32_t*>(p.a) + first * p.a_row;
    if (p.a_row != words) {
      own.left.resize(std::max<size_t>(own.left.size(), rows * words));
      for (int64_t i = 0; i < rows; ++i) std::memcpy(&own.left[i * words], a + i * p.a_row, words * 4);
      a = own.left.data();
    }
    own.result.resize(kRowBlocks.front() * panel_width_);
    for (int64_t column = 0; column < p.n; column += panel_width_) {
      primitive.run(own.stream.get(), {a, static_cast<const char*>(p.b) + column / panel_width_ * p.b_panel,
                                       own.result.data()});
      for (int64_t i = 0; i < rows; ++i) {
        const float* from = &own.result[i * panel_width_];
        float* to = p.c + (first + i) * p.c_row + column;
        p.accumulate ? simd_.add(from, to, panel_width_, to) : simd_.scale(from, 1, panel_width_, to);
      }
    }
  }

  const VectorKernels& simd_;
  const int64_t panel_width_;
  Owned<dnnl_engine> engine_;
  std::vector<Thread> threads_;
};

}  // namespace

std::unique_ptr<MatmulLibrary> open_onednn(const VectorKernels& simd, int threads) {
  return onednn().is_loaded() ? std::make_unique<OneDnn>(simd, threads) : nullptr;
}

}  // namespace lathe::cpu
