// Choose a card and the build for it, and put the code and the weights there on the first call.
#include <stdlib.h>

#include "card.h"

_Thread_local struct Place here = {-1, NULL, true};

void bridge_library_use_card(int card, void* stream, int waits) {
  here.number = card, here.stream = stream, here.waits = waits;
}

static int arch_of(int number) {
  CUdevice device;
  int major = 0, minor = 0;
  if (driver.cuDeviceGet(&device, number)) return 0;
  driver.cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  driver.cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
  return 10 * major + minor;
}

// The newest comes first.
static int build_for(int number) {
  const int arch = arch_of(number);
  int build = 0;
  for (; builds[build].target; ++build) {
    if (builds[build].arch > arch) continue;
    const DeviceCode* code = builds[build].codes;
    return code->source && !code->cubin && open_nvrtc() ? -1 : build;
  }
  if (!arch) return fail("TargetError", "This machine has no card with the number %d", number), -1;
  fail("TargetError", "The model was compiled for sm_%d, and card %d is sm_%d. Compile it with the target "
       "\"cuda -arch=sm_%d\" too", builds[build - 1].arch, number, arch, arch);
  return -1;
}

int bridge_library_choose_card(int* card) {
  if (open_driver()) return -1;
  if (*card >= 0) return build_for(*card);
  int count = 0, build;
  if (!driver.cuCtxGetDevice(card) && (build = build_for(*card)) >= 0) return build;
  driver.cuDeviceGetCount(&count);
  for (*card = 0; (build = build_for(*card)) < 0 && *card + 1 < count;) ++*card;
  return build;
}

int card_of(const void* data) {
  CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  int kind = 0, number = -1;
  if (!data || driver.cuPointerGetAttributes(2, asked, (void*[]){&kind, &number}, (CUdeviceptr)data)) return -1;
  return kind == CU_MEMORYTYPE_DEVICE ? number : -1;
}

int card_asked_for(void* const* ports) {
  int number = here.number;
  for (int i = 0; number < 0 && i < public_ports(); ++i) number = card_of(ports[i]);
  return number;
}

// A cubin runs on the later cards of its own generation. For any other, the driver compiles the PTX.
static RunStatus load_module(const Card* card, const DeviceCode* code, Module* module) {
  const int arch = arch_of(card->number);
  const bool takes_ptx = code->cubin && arch / 10 != card->build->arch / 10;
  char* compiled = NULL;
  RunStatus status = code->cubin ? RUN_DONE : compile_source(code, arch, &compiled);
  const char* image = compiled ? compiled : takes_ptx ? code->ptx : code->cubin;
  if (status == RUN_DONE) status = DRIVER(cuModuleLoadData, &module->handle, image);
  free(compiled);
  if (status == RUN_FAILED && takes_ptx) {
    return fail("TargetError", "The driver cannot compile the model's PTX for this sm_%d card. Update the driver, or "
                "compile the model with the target \"cuda -arch=sm_%d\" too", arch, arch);
  }
  TRY(status);
  int count = 0;
  while (code->kernels[count]) ++count;
  if (!(module->functions = calloc(count, sizeof(Function)))) return fail("MemoryError", "There is not enough memory");
  while (count--) TRY(DRIVER(cuModuleGetFunction, &module->functions[count].handle, module->handle, code->kernels[count]));
  return RUN_DONE;
}

static RunStatus upload(const Instance* instance, Card* card) {
  for (int i = 0; card->build->codes[i].source; ++i) TRY(load_module(card, &card->build->codes[i], &card->modules[i]));
  if (!instance->weights_size) return RUN_DONE;
  if (file_changed(instance)) return RUN_FILE_CHANGED;
  TRY(DRIVER(cuMemAlloc_v2, (CUdeviceptr*)&card->weights, instance->weights_size));
  TRY(copy(card->weights, instance->weights, instance->weights_size));
  TRY(DRIVER(cuStreamSynchronize, here.stream));
  return file_changed(instance) ? RUN_FILE_CHANGED : RUN_DONE;
}

bool push_context(const Card* card) { return card->context && !is_forked() && !driver.cuCtxPushCurrent_v2(card->context); }

void pop_context(void) { driver.cuCtxPopCurrent_v2(&(CUcontext){0}); }

// The primary context stays, as it does with CUDA's own runtime: making it again would take a second.
static void release_card(Card* card) {
  if (push_context(card)) {
    release_workspaces(card);
    if (card->weights) driver.cuMemFree_v2((CUdeviceptr)card->weights);
    for (int i = 0; card->build->codes[i].source; ++i) {
      if (card->modules[i].handle) driver.cuModuleUnload(card->modules[i].handle);
    }
    pop_context();
  }
  for (int i = 0; card->build->codes[i].source; ++i) free(card->modules[i].functions);
  free(card);
}

void release_device(Instance* instance) {
  for (size_t i = 0; i < COUNT(instance->cards); ++i) {
    if (instance->cards[i]) release_card(instance->cards[i]);
  }
}

// Whatever a call allocated, or checked on the host, would be lost to the caller's graph.
static RunStatus refuse_capture(void) {
  CUstreamCaptureStatus is_capturing = 0;
  TRY(DRIVER(cuStreamIsCapturing, here.stream, &is_capturing));
  if (!is_capturing) return RUN_DONE;
  return fail("IndexError", "The stream is being captured. The model replays a CUDA graph of its own, so call it "
                            "outside yours");
}

static RunStatus load_card(Instance* instance, int number) {
  const int build = bridge_library_choose_card(&number);
  if (build < 0) return status_of_error();
  int count = 0;
  while (builds[build].codes[count].source) ++count;
  Card* card = calloc(1, sizeof *card + count * sizeof(Module));
  if (!card) return fail("MemoryError", "There is not enough memory");
  card->number = number, card->build = &builds[build];
  pthread_mutex_init(&card->lock, NULL);
  CUdevice device;
  RunStatus status = DRIVER(cuDeviceGet, &device, number);
  if (status == RUN_DONE) status = DRIVER(cuDevicePrimaryCtxRetain, &card->context, device);
  if (status == RUN_DONE && (status = DRIVER(cuCtxPushCurrent_v2, card->context)) == RUN_DONE) {
    if ((status = refuse_capture()) == RUN_DONE) status = upload(instance, card);
    pop_context();
  }
  if (status == RUN_DONE) instance->cards[number] = card;
  else release_card(card);
  return status;
}

RunStatus enter_card(Instance* instance, int number) {
  static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
  if (here.depth) return ++here.depth, RUN_DONE;
  if (number < 0 && bridge_library_choose_card(&number) < 0) return status_of_error();
  if (number >= (int)COUNT(instance->cards)) return fail("TargetError", "Only the first 64 cards can be used");
  if (!instance->cards[number]) {
    pthread_mutex_lock(&loading);
    const RunStatus status = instance->cards[number] ? RUN_DONE : load_card(instance, number);
    pthread_mutex_unlock(&loading);
    TRY(status);
  }
  TRY(DRIVER(cuCtxPushCurrent_v2, instance->cards[number]->context));
  here.card = instance->cards[number], here.depth = 1;
  const RunStatus status = refuse_capture();
  return status == RUN_DONE ? status : leave_card(status);
}

RunStatus leave_card(RunStatus status) {
  if (!--here.depth) pop_context();
  return status;
}
