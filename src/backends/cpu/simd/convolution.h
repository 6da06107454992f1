#pragma once

#include "backends/cpu/simd/vec.h"

namespace lathe::cpu {
namespace {

void sum_products(const float* const* a, const float* const* b, int64_t terms, const float* start,
                  int64_t count, float* y) {
  constexpr int kAtOnce = 4;  // independent sums hide the latency of an FMA, and share the loads of pointers
  int64_t done = 0;
  for (; done + kAtOnce * kLanes <= count; done += kAtOnce * kLanes) {
    Vec sums[kAtOnce];
    for (int j = 0; j < kAtOnce; ++j) sums[j] = start ? load(start + done + j * kLanes) : Vec{};
    for (int64_t i = 0; i < terms; ++i) {
      for (int j = 0; j < kAtOnce; ++j)
        sums[j] = fma(load(a[i] + done + j * kLanes), load(b[i] + done + j * kLanes), sums[j]);
    }
    for (int j = 0; j < kAtOnce; ++j) store(y + done + j * kLanes, sums[j]);
  }
  each_vector(count - done, [=](auto at) {
    Vec sum = start ? at(start + done) : Vec{};
    for (int64_t i = 0; i < terms; ++i) sum = fma(at(a[i] + done), at(b[i] + done), sum);
    at.put(y + done, sum);
  });
}

}  // namespace
}  // namespace lathe::cpu
