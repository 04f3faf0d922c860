// A QEMU plugin that prints how many instructions a program of one thread ran. Debian has no header for these.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

size_t qemu_plugin_tb_n_insns(const void* block);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*translated)(uint64_t, void*));
void qemu_plugin_register_vcpu_tb_exec_cb(void* block, void (*ran)(unsigned, void*), int flags, void* data);
void qemu_plugin_register_atexit_cb(uint64_t id, void (*ended)(uint64_t, void*), void* data);

int qemu_plugin_version = 1;
static uintptr_t total;

static void ran(unsigned cpu, void* length) { total += (uintptr_t)length; }

static void translated(uint64_t id, void* block) {
  qemu_plugin_register_vcpu_tb_exec_cb(block, ran, 0, (void*)qemu_plugin_tb_n_insns(block));
}

static void ended(uint64_t id, void* path) {
  FILE* file = fopen(path, "w");
  if (!file) abort();
  fprintf(file, "%ju\n", (uintmax_t)total);
  fclose(file);
}

// Its one argument is to=PATH.
int qemu_plugin_install(uint64_t id, const void* system, int argc, char** argv) {
  if (argc != 1) return -1;
  qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
  qemu_plugin_register_atexit_cb(id, ended, strdup(argv[0] + strlen("to=")));
  return 0;
}
