#pragma once

#include <cstdint>

// One step of one sequence of an LSTM, apart from its matmuls. Like VectorKernels, these exist once for each
// instruction set. Rows of gates are [input | forget | candidate | output], each `hidden` wide.
namespace lathe::cpu {

struct CellStep {
  int64_t hidden;
  const float *preactivations, *bias;
  const float* inputs;  // added to `preactivations`; may be null
  float* gates;         // may be null, or `inputs`
  float* c;             // updated
  float* output;
};

struct CellGradient {
  int64_t hidden;
  const float *gates, *c, *d_output;
  const float* previous_c;  // null for zeros
  float* dc;                // updated
  float* d_gates[2];        // before their activations: for the next matmul, and to keep
  float* d_bias;            // they are added to it
  float* output;            // computed again; may be null
};

struct CellKernels {
  void (*forward)(const CellStep&);
  void (*backward)(const CellGradient&);
};

}  // namespace lathe::cpu
