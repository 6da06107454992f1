// An LD_PRELOAD library that breaks a program's file operations and moves its clocks. Sleeps take no real time.
//
//   FAULT_ROOT   only operations on paths that start with this are counted
//   FAULT_AT     the number of the one that goes wrong, from 1
//   FAULT_KIND   kill; once: it fails; full: it fails, and so does all that needs room from then on
//   NO_LINKS     the file system has no links
//   CLOCK_SHIFT  seconds added to the date
//   ROW_SECONDS  seconds that pass with each row of metrics.jsonl
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static long operations, skipped_nanoseconds;

static long setting(const char* name) { return getenv(name) ? atol(getenv(name)) : 0; }

static int fails(const char* path, int needs_room) {
  const char *root = getenv("FAULT_ROOT"), *kind = getenv("FAULT_KIND");
  if (!root || strncmp(path, root, strlen(root)) != 0) return 0;
  const long past = ++operations - setting("FAULT_AT");
  if (past == 0) fputs("fault injected\n", stderr);
  if (past == 0 && strcmp(kind, "kill") == 0) raise(SIGKILL);
  if (past != 0 && !(past > 0 && needs_room && strcmp(kind, "full") == 0)) return 0;
  errno = ENOSPC;
  return 1;
}

static int link_fails(const char* path) {
  if (!setting("NO_LINKS")) return fails(path, 1);
  errno = EPERM;
  return 1;
}

ssize_t write(int descriptor, const void* bytes, size_t count) {
  char name[64], path[4096] = {0};
  snprintf(name, sizeof name, "/proc/self/fd/%d", descriptor);
  if (readlink(name, path, sizeof path - 1) < 0) path[0] = 0;
  if (strstr(path, "metrics.jsonl")) skipped_nanoseconds += setting("ROW_SECONDS") * 1000000000;
  return fails(path, 1) ? -1 : REAL(write)(descriptor, bytes, count);
}

int rename(const char* from, const char* to) { return fails(to, 0) ? -1 : REAL(rename)(from, to); }
int mkdir(const char* path, mode_t mode) { return access(path, F_OK) != 0 && fails(path, 1) ? -1 : REAL(mkdir)(path, mode); }
int remove(const char* path) {
  struct stat status;
  return lstat(path, &status) == 0 && fails(path, 0) ? -1 : REAL(remove)(path);
}
int link(const char* from, const char* to) { return link_fails(to) ? -1 : REAL(link)(from, to); }
int symlink(const char* target, const char* to) { return link_fails(to) ? -1 : REAL(symlink)(target, to); }
// Only a power cut needs it, and it would take most of the tests' time.
int fsync(int descriptor) { return descriptor < 0 ? -1 : 0; }

int nanosleep(const struct timespec* length, struct timespec* left) {
  (void)left;
  skipped_nanoseconds += length->tv_sec * 1000000000 + length->tv_nsec;
  return 0;
}

int clock_gettime(clockid_t clock, struct timespec* now) {
  const int status = REAL(clock_gettime)(clock, now);
  const long nanoseconds = now->tv_nsec + skipped_nanoseconds;
  now->tv_sec += nanoseconds / 1000000000 + (clock == CLOCK_REALTIME ? setting("CLOCK_SHIFT") : 0);
  now->tv_nsec = nanoseconds % 1000000000;
  return status;
}

time_t time(time_t* result) {
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  if (result) *result = now.tv_sec;
  return now.tv_sec;
}
