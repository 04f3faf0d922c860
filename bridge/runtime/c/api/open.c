// Load an artifact's code, map its weights, and let go of both.
#include "internal.h"

#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <unistd.h>

#ifdef __x86_64__
#define MACHINE EM_X86_64
#else
#define MACHINE EM_AARCH64
#endif

#define EXPORTED(model, name) ((__typeof__(bridge_library_##name)*)dlsym((model)->library, "bridge_library_" #name))

static _Atomic(const Pool*) process_pool;

static bool copy_code(const Archive* archive, int to) {
  const off_t end = archive->code.offset + archive->code.size;
  for (off_t from = archive->code.offset; from < end;) {
    if (sendfile(to, archive->file, &from, end - from) <= 0) return false;
  }
  return true;
}

static bool is_foreign(const Archive* archive) {
  Elf64_Ehdr elf;
  return pread(archive->file, &elf, sizeof elf, archive->code.offset) == sizeof elf && elf.e_machine != MACHINE;
}

static void take_second_architecture(Archive* archive) {
  Footer footer;
  Span* code = &archive->code;
  if (pread(archive->file, &footer, sizeof footer, code->offset + code->size - sizeof footer) == sizeof footer &&
      !memcmp(footer.magic, SECOND_MAGIC, sizeof footer.magic) && footer.weights_offset > 0 &&
      footer.weights_offset < code->size) {
    *code = (Span){code->offset + footer.weights_offset, code->size - footer.weights_offset};
  }
}

static BridgeStatus load_code(BridgeModel* model) {
  static atomic_uint loads;  // The dynamic loader would answer an old path with the old library.
  if (is_foreign(&model->archive)) take_second_architecture(&model->archive);
  if (is_foreign(&model->archive)) {
    return bridge_fail(BRIDGE_TARGET_ERROR,
                       "The model was compiled for another architecture. Compile it for this one.");
  }
  const char* folder = secure_getenv("TMPDIR");
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/bridge-%u-XXXXXX", folder && *folder ? folder : "/tmp", loads++);
  const int copy = mkostemp(path, O_CLOEXEC);
  const char* problem = copy < 0 || !copy_code(&model->archive, copy) ? strerror(errno) : NULL;
  if (!problem && !(model->library = dlopen(path, RTLD_NOW | RTLD_LOCAL))) problem = dlerror();
  if (copy >= 0) close(copy), unlink(path);
  if (!problem) return BRIDGE_OK;
  return bridge_fail(BRIDGE_ARTIFACT_ERROR, "Cannot load the model's library: %s. %s.", problem,
                     strstr(problem, "GLIBC_")
                         ? "Compile the model on a system whose C library is no newer than this one's"
                         : "TMPDIR must name a folder with free space whose files may be executed");
}

// The first library's pool serves every model, so that library stays loaded.
static const Pool* shared_pool(BridgeModel* model) {
  const Pool* none = NULL;
  model->holds_pool = atomic_compare_exchange_strong(&process_pool, &none, EXPORTED(model, pool));
  return process_pool;
}

static BridgeStatus start(BridgeModel* model) {
  model->interface = EXPORTED(model, interface);
  model->watch = EXPORTED(model, watch), model->run = EXPORTED(model, run);
  model->axis = EXPORTED(model, axis), model->shapes = EXPORTED(model, shapes);
  model->run_shaped = EXPORTED(model, run_shaped);
  model->close = EXPORTED(model, close), model->error = EXPORTED(model, error);
  model->keeps_state = EXPORTED(model, keeps_state) && *EXPORTED(model, keeps_state);
  if (model->keeps_state) {
    model->session_open = EXPORTED(model, session_open), model->session_close = EXPORTED(model, session_close);
    model->session_shapes = EXPORTED(model, session_shapes), model->session_run = EXPORTED(model, session_run);
    model->session_reset = EXPORTED(model, session_reset);
  }
  if (!model->interface) return bridge_fail(BRIDGE_ARTIFACT_ERROR, "The library holds no model. Compile it again.");
  if (model->interface->device_type != kDLCPU) {
    if (!EXPORTED(model, choose_card)) {
      return bridge_fail(BRIDGE_TARGET_ERROR, "This model for a CUDA card runs only through TVM. Compile it again.");
    }
    if (EXPORTED(model, choose_card)(&(int){-1}) < 0) return bridge_fail(BRIDGE_TARGET_ERROR, "%s.", model->error());
  }
  const int build = EXPORTED(model, choose)();
  if (build < 0) return bridge_fail(BRIDGE_TARGET_ERROR, "%s.", model->error());
  const Span weights = model->archive.weights;
  model->instance = EXPORTED(model, open)(build, model->archive.file, weights.offset, weights.size,
                                          shared_pool(model), bridge_physical_cores());
  if (!model->instance) return bridge_fail(BRIDGE_ARTIFACT_ERROR, "%s.", model->error());
  bridge_watch_file(model, &model->archive.status);
  return BRIDGE_OK;
}

void bridge_watch_file(BridgeModel* model, const struct stat* status) {
  const int64_t modified = status->st_mtim.tv_sec * INT64_C(1000000000) + status->st_mtim.tv_nsec;
  model->watch(model->instance, model->archive.file, status->st_size, modified);
}

BridgeStatus bridge_open(const char* path, int threads, BridgeModel** opened) {
  if (opened) *opened = NULL;
  if (!path || !opened) return bridge_fail(BRIDGE_INPUT_ERROR, "bridge_open needs a path and a place for the model.");
  BridgeModel* model = calloc(1, sizeof *model);
  if (!model) return bridge_fail(BRIDGE_MEMORY_ERROR, "There is not enough memory.");
  model->archive.file = -1;
  BridgeStatus status = bridge_thread_count(threads, &model->threads);
  if (!status) status = bridge_read_archive(path, &model->archive);
  if (!status) status = load_code(model);
  if (!status) status = start(model);
  if (status) return bridge_close(model), status;
  *opened = model;
  return BRIDGE_OK;
}

void bridge_close(BridgeModel* model) {
  if (!model) return;
  if (model->instance) model->close(model->instance);
  if (model->library && !model->holds_pool) dlclose(model->library);
  if (model->archive.file >= 0) close(model->archive.file);
  free(model);
}

int bridge_threads(const BridgeModel* model) { return model->threads; }
