#include "graph/passes/teacher.h"

#include <string>
#include <utility>

#include "core/error.h"
#include "graph/passes/passes.h"
#include "ops/experts/route.h"
#include "ops/nn/linear.h"

namespace lathe {
namespace {

Node take_plain_head(Graph& graph) {
  const auto place = graph.nodes.begin() + static_cast<ptrdiff_t>(graph.producer_of(graph.output));
  if (!place->is<LinearOp>()) {
    fail_input(
        "LLaMA-Adapter v2 rescales the logits, which distillation does not support. Choose another "
        "--method.");
  }
  Node head = std::move(*place);
  graph.nodes.erase(place);
  return head;
}

// Gives the teacher's values and parameters places in the student's graph, and returns its nodes.
std::vector<Node> move_teacher(Graph& student, Graph teacher) {
  const auto first_parameter = static_cast<int32_t>(student.parameters.size());
  for (Parameter& parameter : teacher.parameters) {
    parameter.trained = false;
    for (Piece& piece : parameter.pieces) piece.name.insert(0, kTeacherPrefix);
    student.add(std::move(parameter));
  }
  std::vector<Value> places(teacher.values.size());
  for (Node& node : teacher.nodes) {
    node.name.insert(0, kTeacherPrefix);
    if (const auto* route = node.op.get_if<RouteOp>()) {
      RouteOp unbalanced = *route;
      unbalanced.balance_weight = 0;
      node.op = unbalanced;
    }
    for (Value& value : node.operands) {
      if (!value) continue;
      ValueInfo info = teacher[value];
      if (info.storage == Storage::parameter) info.index += first_parameter;
      Value& place = places[value.id];
      if (!place)
        place = info.storage == Storage::input ? student.input(static_cast<Input>(info.index))
                                               : student.add(info);
      value = place;
    }
  }
  return std::move(teacher.nodes);
}

}  // namespace

Graph with_teacher(Graph student, Graph teacher, const Divergence& divergence) {
  const DistillationOp op{
      .divergence = divergence, .logit_cap = student.logit_cap, .teacher_cap = teacher.logit_cap};
  remove_dropout(teacher);
  Node teacher_head = take_plain_head(teacher);
  teacher.nodes.push_back(std::move(teacher_head));
  // The teacher runs first, so its activations are gone before the student's pile up.
  std::vector<Node> nodes = move_teacher(student, std::move(teacher));
  const auto theirs = nodes.back().get<LinearOp>();
  nodes.pop_back();
  const Node head = take_plain_head(student);
  const auto own = head.get<LinearOp>();
  if (student[own.y].cols != student[theirs.y].cols)
    fail("with_teacher: the student has {} logits, and the teacher {}", student[own.y].cols,
         student[theirs.y].cols);
  student.nodes.insert(student.nodes.begin(), nodes.begin(), nodes.end());
  student.output = student.temporary_f32(1, Rows::scored);
  student.nodes.push_back(head.with(op, {.x = own.x,
                                         .weight = own.weight,
                                         .teacher_x = theirs.x,
                                         .teacher_weight = theirs.weight,
                                         .losses = student.output}));
  return student;
}

}  // namespace lathe
