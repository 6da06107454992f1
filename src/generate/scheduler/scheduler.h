#pragma once

#include <list>
#include <map>
#include <vector>

#include "generate/decoder.h"
#include "generate/scheduler/job.h"

namespace lathe {

// Decides which jobs hold sequence slots and pages, and how many tokens each writes in a step.
//
// Jobs come in groups. Within a group the order is first come, first served, which gives the most throughput,
// and an offline scheduler puts all jobs in one. An interactive scheduler has a group for each request, and
// is fair between them: a short one goes first, and the oldest never starves.
class Scheduler {
 public:
  Scheduler(Decoder& decoder, bool interactive) : decoder_(decoder), interactive_(interactive) {}

  void add(SampleJob job);
  // Frees the pages of these requests at once. Jobs that schedule() returned stay valid until drop_ended().
  void cancel(RequestId first, RequestId last);
  // The jobs of the next step. Each has its `chunk` set, and room for it. Empty only if there are no jobs.
  std::vector<SampleJob*> schedule();
  // Makes a job of each sample that `job` stands for, and returns them, `job` first.
  std::vector<SampleJob*> fork(SampleJob& job);
  void drop_ended();

  // Fills in the counts of samples, reused tokens and preemptions.
  void report(GeneratorLoad& load) const;

 private:
  using Jobs = std::list<SampleJob>;  // oldest first

  struct Group {
    Jobs running, waiting;
    int64_t slots = 0;  // the running jobs' samples
  };
  struct Victim {
    Group* group;
    Jobs::iterator job;
    int64_t slots;  // of its group, once its younger victims are gone
  };
  // What is left of a step's tokens, and of its rows of logits beyond one for each job.
  struct Budget {
    int64_t tokens, rows;
  };

  // scheduler.cpp
  RequestId group_of(const SampleJob& job) const;
  bool is_overdue(const Group& group) const;
  void preempt(Group& group, Jobs::iterator job);
  Group& group_to_shrink();
  void reserve_running();

  // admission.cpp
  void admit();
  bool admit_from(Group& group, int64_t held_back);
  bool is_being_written(const Group& group, const SampleJob& next) const;
  std::vector<Victim> victims_for(const Group& group, const SampleJob& next);
  bool has_pages_without(const std::vector<Victim>& victims, const SampleJob& next);
  SampleJob* job_with_spare_copy(const Group& taker);
  void postpone_copy(SampleJob& job);
  bool make_room(const Group& group, SampleJob& next, std::vector<Victim> victims);

  // budget.cpp
  std::vector<SampleJob*> split_budget();
  static int64_t tokens_to_prefill(const Group& group);
  static bool grant(Group& group, Budget& budget);

  Decoder& decoder_;
  const bool interactive_;
  std::map<RequestId, Group> groups_;  // oldest first
  int64_t free_slots_ = decoder_.capacity().sequences;
  // The steps in which the oldest group has had nothing running.
  RequestId oldest_ = 0;
  int64_t stalled_steps_ = 0;
  int64_t reused_tokens_ = 0, preemptions_ = 0;
};

}  // namespace lathe
