// Find NVIDIA's driver. Nothing else of CUDA is needed.
#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

#include "card.h"

#define OLDEST_DRIVER 13000
#define NO_CARD "The model was compiled for a CUDA card (sm_%d), and this machine has no card or no NVIDIA driver for " \
                "CUDA 13 (%s). Run it on a machine with both, or compile it with the target \"llvm\""

struct Driver driver;
static pid_t opener;
static char driver_problem[256];
static CUresult started;

static const char* reason_for(CUresult result) {
  const char* reason = NULL;
  driver.cuGetErrorString(result, &reason);
  return reason ? reason : "an unknown error";
}

static void load_driver(void) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
#define FIND(name, ...) &&(driver.name = dlsym(library, #name))
  if (!(library DRIVER_FUNCTIONS(FIND))) return (void)snprintf(driver_problem, sizeof driver_problem, "%s", dlerror());
  int version = 0;
  opener = getpid();
  if ((started = driver.cuInit(0))) {
    snprintf(driver_problem, sizeof driver_problem, "%s", reason_for(started));
  } else if (driver.cuDriverGetVersion(&version) || version < OLDEST_DRIVER) {
    snprintf(driver_problem, sizeof driver_problem, "its driver is for CUDA %d.%d", version / 1000, version % 1000 / 10);
  }
}

bool is_forked(void) { return opener && opener != getpid(); }

RunStatus open_driver(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load_driver);
  if (is_forked() || started == CUDA_ERROR_NOT_INITIALIZED) {
    return fail("TargetError", "CUDA cannot be used in a forked child of a process that has used it, as loading this "
                               "model does. Start workers with multiprocessing's \"spawn\", or load after the fork");
  }
  return *driver_problem ? fail("TargetError", NO_CARD, builds->arch, driver_problem) : RUN_DONE;
}

RunStatus checked(CUresult result, const char* function) {
  if (!result) return RUN_DONE;
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    return fail("MemoryError", "The card's memory is full. Free some, as torch.cuda.empty_cache() does, or give "
                               "smaller inputs");
  }
  return fail("RuntimeError", "The CUDA driver's %s failed: %s", function, reason_for(result));
}
