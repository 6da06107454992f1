#include "quant/quantization.h"

namespace lathe {

const std::vector<std::pair<std::string, Quantization>>& quantization_names() {
  using enum Quantization;
  static const std::vector<std::pair<std::string, Quantization>> kNames = {
      {"int8", int8},     {"int4", int4},     {"q8_0", q8_0},     {"q4_0", q4_0},
      {"iq4_nl", iq4_nl}, {"q4_k_m", q4_k_m}, {"q5_k_m", q5_k_m}, {"q6_k", q6_k}};
  return kNames;
}

const std::string& name_of(Quantization quantization) {
  return quantization_names()[static_cast<size_t>(quantization)].first;
}

}  // namespace lathe
