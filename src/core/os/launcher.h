#pragma once

// What mpirun or srun says about this process, through its environment.
namespace lathe {

// Each is 1 without a launcher.
int launched_ranks();
int local_ranks();
// The processes that torchrun, or a launcher like it, started. They cannot join each other.
int torchrun_processes();
// Among the ranks on this machine.
int local_rank();

}  // namespace lathe
