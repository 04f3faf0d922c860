// How many threads a call uses, by the rules of bridge/runtime/threads.py and targets/host.py.
#include "internal.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifndef BRIDGE_ROOT  // Tests put another /proc and /sys under it.
#define BRIDGE_ROOT ""
#endif

static int least(long a, long b) { return a < b ? a : b; }

static FILE* open_in(const char* folder, const char* name) {
  char path[3 * PATH_MAX];
  snprintf(path, sizeof path, "%s%s/%s", BRIDGE_ROOT, folder, name);
  return fopen(path, "re");
}

// How many of its first two numbers the file has.
static int read_numbers(const char* folder, const char* name, long* first, long* second) {
  FILE* file = open_in(folder, name);
  if (!file) return 0;
  const int count = fscanf(file, "%ld %ld", first, second);
  fclose(file);
  return count;
}

static int quota_of(const char* group) {
  long quota = 0, period = 0, unused;
  if (read_numbers(group, "cpu.max", &quota, &period) < 2) {
    read_numbers(group, "cpu.cfs_quota_us", &quota, &unused);
    read_numbers(group, "cpu.cfs_period_us", &period, &unused);
  }
  return quota > 0 && period > 0 ? least((quota + period - 1) / period, INT_MAX) : INT_MAX;
}

// The least quota of a group and of those above it, wherever that version of cgroups is mounted.
static int quota_under_mounts(const char* type, const char* path) {
  FILE* mounts = open_in("/proc/self", "mountinfo");
  char line[3 * PATH_MAX], root[PATH_MAX], point[PATH_MAX], group[2 * PATH_MAX];
  int quota = INT_MAX;
  while (mounts && fgets(line, sizeof line, mounts)) {
    if (!strstr(line, type) || sscanf(line, "%*s %*s %*s %4095s %4095s", root, point) < 2) continue;
    // A container may see only its own group, under a path that is the host's.
    const size_t skipped = strcmp(root, "/") ? strlen(root) : 0;
    const bool is_inside = !strncmp(path, root, skipped) && path[skipped] == '/';
    snprintf(group, sizeof group, "%s%s", point, is_inside ? path + skipped : "");
    for (;; *strrchr(group, '/') = 0) {
      quota = least(quota, quota_of(group));
      if (strlen(group) <= strlen(point)) break;
    }
  }
  if (mounts) fclose(mounts);
  return quota;
}

static int cpu_quota(void) {
  FILE* groups = open_in("/proc/self", "cgroup");
  char line[PATH_MAX], controllers[PATH_MAX + 2] = ",", path[PATH_MAX];
  int quota = quota_of("/sys/fs/cgroup");
  while (groups && fgets(line, sizeof line, groups)) {
    if (sscanf(line, "%*d::%[^\n]", path) == 1) {
      quota = least(quota, quota_under_mounts(" - cgroup2 ", path));
    } else if (sscanf(line, "%*d:%[^:]:%[^\n]", controllers + 1, path) == 2 &&
               strstr(strcat(controllers, ","), ",cpu,")) {
      quota = least(quota, quota_under_mounts(" - cgroup ", path));
    }
  }
  if (groups) fclose(groups);
  return quota;
}

static cpu_set_t allowed_cpus(void) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed)) memset(&allowed, 0xFF, sizeof allowed);  // It has more CPUs.
  return allowed;
}

int bridge_physical_cores(void) {
  cpu_set_t allowed = allowed_cpus(), cores;
  CPU_ZERO(&cores);
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    char folder[64];
    long first_sibling = cpu, unused;
    snprintf(folder, sizeof folder, "/sys/devices/system/cpu/cpu%d/topology", cpu);
    read_numbers(folder, "thread_siblings_list", &first_sibling, &unused);
    CPU_SET(first_sibling, &cores);
  }
  return least(CPU_COUNT(&cores), cpu_quota());
}

// The number that a variable has before `ends`, or before its end: 0 if it is empty, and -1 for anything else.
static long setting(const char* name, const char* ends) {
  char *text = getenv(name), *rest;
  if (!text) return 0;
  const long number = strtol(text, &rest, 10);
  return number >= 0 && strchr(ends, rest[strspn(rest, " \t\n")]) ? number : -1;
}

BridgeStatus bridge_thread_count(int asked, int* threads) {
  if (asked < 0) return bridge_fail(BRIDGE_INPUT_ERROR, "The number of threads must be 0 or more, not %d.", asked);
  long count = asked ? asked : setting("TVM_NUM_THREADS", "");
  if (count < 0) return bridge_fail(BRIDGE_INPUT_ERROR, "TVM_NUM_THREADS must be a whole number.");
  if (!count) count = setting("OMP_NUM_THREADS", ",");
  const cpu_set_t allowed = allowed_cpus();
  *threads = least(count > 0 ? count : bridge_physical_cores(), CPU_COUNT(&allowed));
  return BRIDGE_OK;
}
