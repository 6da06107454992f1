#pragma once

#include <string_view>

#include "graph/graph.h"
#include "ops/nn/distillation.h"

namespace lathe {

// What the names of a teacher's tensors start with, in a student's graph.
constexpr std::string_view kTeacherPrefix = "teacher.";

// Makes a graph that runs both models on the same batch, and ends in the student's divergence from the
// teacher at each scored row. It trains and scores, but does not decode. The teacher's parameters are frozen,
// and follow the student's, so a store made from the result also runs the student's own graph.
Graph with_teacher(Graph student, Graph teacher, const Divergence& divergence);

}  // namespace lathe
