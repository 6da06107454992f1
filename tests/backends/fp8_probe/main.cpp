// Shows test_fp8.py what the FP8 codec and the CPU's cast make of its numbers.
//   fp8_probe e4m3|e5m2 decode      the f32 values of all 256 codes
//   fp8_probe e4m3|e5m2 encode      a code for each f32 on stdin
//   fp8_probe e4m3|e5m2 COLUMNS     for the matrix on stdin: its scale, cast and transpose
#include <cstdio>
#include <string>
#include <vector>

#include "backends/devices.h"
#include "ops/fp8.h"

using namespace lathe;

template <class T>
static void print(const std::vector<T>& values) {
  std::fwrite(values.data(), sizeof(T), values.size(), stdout);
}

int main(int count, char** words) {
  if (count != 3) return 2;
  const DType format = std::string(words[1]) == "e4m3" ? DType::e4m3 : DType::e5m2;
  const std::string task = words[2];
  std::vector<float> values;
  if (task == "decode") {
    for (int code = 0; code < 256; ++code) values.push_back(fp8_to_float(format, code));
    print(values);
    return 0;
  }
  for (float value = 0; std::fread(&value, sizeof value, 1, stdin) == 1;) values.push_back(value);
  std::vector<uint8_t> codes(values.size());
  if (task == "encode") {
    for (size_t i = 0; i < values.size(); ++i) codes[i] = float_to_fp8(format, values[i]);
    print(codes);
    return 0;
  }
  const int64_t cols = std::stol(task), rows = std::ssize(values) / cols,
                padded = round_up(rows, kFp8Multiple);
  std::vector<uint8_t> transposed(cols * padded, 0xff);
  std::vector<float> scale(1);
  ThreadPool threads(2);
  open_backend("cpu", threads)
      ->run(Fp8CastOp{},
            {Tensor::dense(values.data(), rows, cols),
             {Tensor::dense(codes.data(), rows, cols, format),
              Tensor::dense(transposed.data(), cols, padded, format), Tensor::dense(scale.data(), 1, 1)}});
  print(scale);
  print(codes);
  print(transposed);
}
