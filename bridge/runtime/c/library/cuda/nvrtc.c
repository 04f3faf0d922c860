// Compile the source of a model that was built where there was no NVRTC.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "card.h"

#define NVRTC_FUNCTIONS(X)                                                                             \
  X(nvrtcCreateProgram, void**, const char*, const char*, int, const char* const*, const char* const*) \
  X(nvrtcCompileProgram, void*, int, const char* const*)                                               \
  X(nvrtcGetCUBINSize, void*, size_t*)                                                                 \
  X(nvrtcGetCUBIN, void*, char*)                                                                       \
  X(nvrtcDestroyProgram, void**)

static struct {
  NVRTC_FUNCTIONS(POINTER)
} nvrtc;

RunStatus open_nvrtc(void) {
  void* library = dlopen("libnvrtc.so.13", RTLD_NOW);
#define FIND_IN_NVRTC(name, ...) &&(nvrtc.name = dlsym(library, #name))
  if (library NVRTC_FUNCTIONS(FIND_IN_NVRTC)) return RUN_DONE;
  return fail("TargetError",
              "The model holds CUDA source, which needs NVRTC (%s). Install this package's `cuda` extra: here, or "
              "where the model is compiled, and it will then hold machine code",
              dlerror());
}

RunStatus compile_source(const DeviceCode* code, int arch, char** cubin) {
  TRY(open_nvrtc());
  int count = 0;
  while (code->options[count]) ++count;
  char architecture[32];
  const char* options[count + 1];
  snprintf(architecture, sizeof architecture, "--gpu-architecture=sm_%d", arch);
  for (int i = 0; i <= count; ++i) options[i] = i < count ? code->options[i] : architecture;
  void* program = NULL;
  size_t size = 0;
  int result = nvrtc.nvrtcCreateProgram(&program, code->source, "kernels.cu", 0, NULL, NULL);
  if (!result) result = nvrtc.nvrtcCompileProgram(program, count + 1, options);
  if (!result) result = nvrtc.nvrtcGetCUBINSize(program, &size);
  if (!result && (*cubin = malloc(size))) result = nvrtc.nvrtcGetCUBIN(program, *cubin);
  if (program) nvrtc.nvrtcDestroyProgram(&program);
  if (!result) return *cubin ? RUN_DONE : fail("MemoryError", "There is not enough memory");
  return fail("TargetError", "NVRTC could not compile the model for sm_%d (its error %d). Install a newer one", arch,
              result);
}
