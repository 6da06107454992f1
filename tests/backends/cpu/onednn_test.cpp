#include "backends/cpu/matmul/onednn.h"

#include <gtest/gtest.h>

#include <vector>

#include "backends/cpu/backend.h"

namespace lathe::cpu {
namespace {

// Our own kernels take whatever oneDNN does not, so the conformance suite would pass without it.
TEST(OneDnn, LoadsAndTakesTheWholeBlocksOfRows) {
  const VectorKernels& simd = *instruction_sets().front();
  const auto library = open_onednn(simd, 1);
  ASSERT_NE(library, nullptr);

  const int64_t m = 83, n = simd.panel_width, k = 32;
  std::vector<float> a(m * k), b(k * n), c(m * n, -1);
  for (int64_t i = 0; i < m; ++i) a[i * k + i % k] = 1;  // picks row i % k of b
  for (int64_t i = 0; i < k * n; ++i) b[i] = static_cast<float>(i);
  const MatmulArgs args{.a = a.data(),
                        .a_row = k,
                        .a_step = 1,
                        .b = b.data(),
                        .b_step = 4 * n,
                        .b_panel = 4 * n * k,
                        .c = c.data(),
                        .c_row = n,
                        .m = m,
                        .n = n,
                        .k = k};
  ASSERT_EQ(library->matmul(args, 0), 80);
  for (int64_t i = 0; i < m * n; ++i) ASSERT_EQ(c[i], i < 80 * n ? b[i % (k * n)] : -1) << i;
}

}  // namespace
}  // namespace lathe::cpu
