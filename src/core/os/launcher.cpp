#include "core/os/launcher.h"

#include <algorithm>
#include <cstdlib>
#include <initializer_list>

namespace lathe {
namespace {

int first_set(std::initializer_list<const char*> names, long least) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name))
      return static_cast<int>(std::max(std::strtol(value, nullptr, 10), least));
  }
  return static_cast<int>(least);
}

}  // namespace

// Only launchers set these; a batch script's SLURM_NTASKS says nothing of what runs in it.
int launched_ranks() { return first_set({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}, 1); }

int local_ranks() {
  return first_set({"OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE"}, 1);
}

int torchrun_processes() { return std::getenv("RANK") ? first_set({"WORLD_SIZE"}, 1) : 1; }

int local_rank() { return first_set({"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"}, 0); }

}  // namespace lathe
