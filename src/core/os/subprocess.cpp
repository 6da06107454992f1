#include "core/os/subprocess.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <vector>

#include "core/error.h"

namespace lathe {
namespace {

int checked_for_child(long result) {
  if (result < 0) fail("cannot run it: {}", std::strerror(errno));
  return static_cast<int>(result);
}

struct ChildDescriptor {
  explicit ChildDescriptor(int number) : number(checked_for_child(number)) {}
  ChildDescriptor(const ChildDescriptor&) = delete;
  ChildDescriptor& operator=(const ChildDescriptor&) = delete;
  ~ChildDescriptor() { ::close(number); }

  const int number;
};

// With a launcher's variables, a child that uses MPI would take itself for this rank.
std::vector<char*> environment_for_child() {
  std::vector<char*> kept;
  for (char** entry = environ; *entry; ++entry) {
    const std::string_view text = *entry;
    if (!text.starts_with("OMPI_") && !text.starts_with("PMI") && !text.starts_with("SLURM_STEP_NUM_TASKS="))
      kept.push_back(*entry);
  }
  kept.push_back(nullptr);
  return kept;
}

// In a process group of its own, so that it can be killed with its children, and Ctrl-C does not reach it.
pid_t spawn_shell(std::string command, int input, int output) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  sigset_t ignored_here;
  sigemptyset(&ignored_here);
  sigaddset(&ignored_here, SIGPIPE);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigdefault(&attributes, &ignored_here);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGDEF);
  std::string shell = "/bin/sh", flag = "-c";
  char* const arguments[] = {shell.data(), flag.data(), command.data(), nullptr};
  pid_t child = 0;
  const int error =
      posix_spawn(&child, shell.c_str(), &actions, &attributes, arguments, environment_for_child().data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) fail("cannot run it: {}", std::strerror(error));
  return child;
}

void read_available(int pipe, std::string& output, size_t most_bytes) {
  char block[4096];
  for (ssize_t count = 0; (count = ::read(pipe, block, sizeof block)) > 0;) {
    output.append(block, count);
    if (output.size() > most_bytes) fail("it printed more than {} bytes", most_bytes);
  }
}

}  // namespace

std::string run_in_shell(const std::string& command, std::string_view input, size_t most_bytes,
                         const std::function<void()>& poll) {
  // A file in memory never blocks its writer, and raises no SIGPIPE if the command does not read it.
  const ChildDescriptor file(::memfd_create("stdin", MFD_CLOEXEC));
  for (auto rest = input; !rest.empty();)
    rest.remove_prefix(checked_for_child(::write(file.number, rest.data(), rest.size())));
  checked_for_child(::lseek(file.number, 0, SEEK_SET));
  int ends[2];
  checked_for_child(::pipe2(ends, O_CLOEXEC));
  const ChildDescriptor reader(ends[0]), writer(ends[1]);
  checked_for_child(::fcntl(reader.number, F_SETFL, O_NONBLOCK));

  const pid_t child = spawn_shell(command, file.number, writer.number);
  std::string output;
  int status = 0;
  try {
    // It is over when it exits, and not when the pipe closes, which a server that it started may prevent.
    while (checked_for_child(::waitpid(child, &status, WNOHANG)) == 0) {
      pollfd readable{reader.number, POLLIN, 0};
      ::poll(&readable, 1, 2);
      read_available(reader.number, output, most_bytes);
      poll();
    }
  } catch (...) {
    ::kill(-child, SIGKILL);
    ::waitpid(child, nullptr, 0);
    throw;
  }
  if (WIFSIGNALED(status))
    fail("it was ended by signal {} ({})", WTERMSIG(status), strsignal(WTERMSIG(status)));
  if (WEXITSTATUS(status) != 0) fail("it exited with status {}", WEXITSTATUS(status));
  read_available(reader.number, output, most_bytes);
  return output;
}

}  // namespace lathe
