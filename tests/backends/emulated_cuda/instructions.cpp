#include "backends/emulated_cuda/instructions.h"

#include "backends/emulated_cuda/threads.h"
#include "core/dtype.h"

namespace lathe::emulation {
namespace {

// `Lane` has a static exchange(), which takes a function from a lane's number to its operands.
template <class Lane>
Lane run_warp_instruction(Lane mine) {
  sync_warp(&mine, [](const Lanes& lanes) {
    Lane::exchange([&](int i) -> Lane& { return *static_cast<Lane*>(lanes[i]); });
  });
  return mine;
}

struct Shuffle {
  float value;
  int from;
  float result = 0;

  static void exchange(auto lane) {
    for (int i = 0; i < kLanes; ++i) lane(i).result = lane(lane(i).from % kLanes).value;
  }
};

struct Ballot {
  bool vote;
  unsigned result = 0;

  static void exchange(auto lane) {
    unsigned votes = 0;
    for (int i = 0; i < kLanes; ++i) votes |= unsigned{lane(i).vote} << i;
    for (int i = 0; i < kLanes; ++i) lane(i).result = votes;
  }
};

struct LoadMatrices {
  uint32_t* words;
  const uint16_t* row;
  bool transposed;

  static void exchange(auto lane) {
    for (int i = 0; i < kLanes; ++i) {
      if (reinterpret_cast<uintptr_t>(lane(i).row) % 16 != 0) stop("a misaligned ldmatrix");
      for (int matrix = 0; matrix < 4; ++matrix) {
        const auto element = [&](int col) -> uint32_t {
          return lane(i).transposed ? lane(8 * matrix + col).row[i / 4] : lane(8 * matrix + i / 4).row[col];
        };
        lane(i).words[matrix] = element(i % 4 * 2) | element(i % 4 * 2 + 1) << 16;
      }
    }
  }
};

struct MultiplyAdd {
  float* sums;
  const uint32_t* a;
  uint32_t b[2];
  bool bf16;

  static void exchange(auto lane) {
    float a[16][16], b[16][8], c[16][8] = {};
    for (int i = 0; i < kLanes; ++i) {
      const int group = i / 4, pair = i % 4 * 2;
      const auto element = [&](const uint32_t* words, int n) {
        const auto bits = static_cast<uint16_t>(words[n / 2] >> n % 2 * 16);
        return lane(i).bf16 ? bf16_to_float(bits) : f16_to_float(bits);
      };
      for (int n = 0; n < 8; ++n)
        a[group + (n & 2 ? 8 : 0)][pair + n % 2 + (n >= 4 ? 8 : 0)] = element(lane(i).a, n);
      for (int n = 0; n < 4; ++n) b[pair + n % 2 + (n >= 2 ? 8 : 0)][group] = element(lane(i).b, n);
    }
    for (int row = 0; row < 16; ++row) {
      for (int k = 0; k < 16; ++k) {
        for (int col = 0; col < 8; ++col) c[row][col] += a[row][k] * b[k][col];
      }
    }
    for (int i = 0; i < kLanes; ++i) {
      for (int n = 0; n < 4; ++n) lane(i).sums[n] += c[i / 4 + (n >= 2 ? 8 : 0)][i % 4 * 2 + n % 2];
    }
  }
};

}  // namespace

float shuffle(float value, int from_lane) { return run_warp_instruction(Shuffle{value, from_lane}).result; }

unsigned ballot(bool vote) { return run_warp_instruction(Ballot{vote}).result; }

void ldmatrix(uint32_t* words, const void* row, bool transposed) {
  run_warp_instruction(LoadMatrices{words, static_cast<const uint16_t*>(row), transposed});
}

void mma(float* sums, const uint32_t* a, uint32_t b0, uint32_t b1, bool bf16) {
  run_warp_instruction(MultiplyAdd{sums, a, {b0, b1}, bf16});
}

}  // namespace lathe::emulation
