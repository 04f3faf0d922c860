// Make a call's launches on a card: record them all, put them on the caller's stream, and wait only where it must.
#include <stdlib.h>
#include <string.h>

#include "card.h"

#define PORT_ALIGNMENT 16  // That of a kernel's widest access.
#define STAGED_ALIGNMENT 256

// What one stream of calls works in. Another may take it over, behind `done`.
typedef struct Workspace {
  struct Workspace* next;
  CUstream stream;
  CUevent done, checked;
  Store arena;  // The activations, and then a copy of each port that a kernel cannot use where it lies.
  Recording recorded;
  Replay replays[2];  // Up to the last check, and after it.
} Workspace;

// One call's part in that.
typedef struct {
  Workspace* space;
  const Schedule* schedule;
  const int64_t* sizes;
  Call call;
} Job;

static _Thread_local double card_seconds;

double bridge_library_card_clock(void) { return card_seconds; }

static void free_workspace(Workspace* space) {
  if (space->done) driver.cuEventSynchronize(space->done), driver.cuEventDestroy_v2(space->done);
  if (space->checked) driver.cuEventDestroy_v2(space->checked);
  for (size_t i = 0; i < COUNT(space->replays); ++i) release_replay(&space->replays[i]);
  if (space->arena.size) driver.cuMemFree_v2((CUdeviceptr)space->arena.data);
  if (space->recorded.scratch.size) driver.cuMemFree_v2((CUdeviceptr)space->recorded.scratch.data);
  if (space->recorded.verdicts.size) driver.cuMemFreeHost(space->recorded.verdicts.data);
  free(space->recorded.launches.items), free(space->recorded.checks.items), free(space);
}

void release_workspaces(Card* card) {
  for (Workspace* first; (first = card->idle); free_workspace(first)) card->idle = first->next;
}

// The stream's own, or else one whose work is done, so that streams do not wait for each other.
static RunStatus take_workspace(Card* card, Workspace** taken) {
  pthread_mutex_lock(&card->lock);
  Workspace** place = &card->idle;
  while (*place && (*place)->stream != here.stream) place = &(*place)->next;
  if (!*place) {
    for (place = &card->idle; *place && driver.cuEventQuery((*place)->done);) place = &(*place)->next;
  }
  Workspace* space = *place;
  if (space) *place = space->next;
  pthread_mutex_unlock(&card->lock);
  if (!space && !(space = calloc(1, sizeof *space))) return fail("MemoryError", "There is not enough memory");
  // An equal handle may be a new stream's.
  RunStatus status = space->done ? DRIVER(cuStreamWaitEvent, here.stream, space->done, 0)
                                 : DRIVER(cuEventCreate, &space->done, CU_EVENT_DISABLE_TIMING);
  if (!status && !space->checked) status = DRIVER(cuEventCreate, &space->checked, CU_EVENT_DISABLE_TIMING);
  if (status) return free_workspace(space), status;
  space->stream = here.stream, *taken = space;
  return RUN_DONE;
}

static void keep_workspace(Card* card, Workspace* space) {
  driver.cuEventRecord(space->done, here.stream);
  pthread_mutex_lock(&card->lock);
  space->next = card->idle, card->idle = space;
  pthread_mutex_unlock(&card->lock);
}

// It keeps nothing. Growing waits for the calls that still use the old memory, so it leaves room for more.
static RunStatus grow(Store* store, size_t size, bool is_on_host) {
  if (size <= store->size) return RUN_DONE;
  if (store->size) {
    TRY(DRIVER(cuStreamSynchronize, here.stream));
    TRY(is_on_host ? DRIVER(cuMemFreeHost, store->data) : DRIVER(cuMemFree_v2, (CUdeviceptr)store->data));
    if (size < store->size + store->size / 2) size = store->size + store->size / 2;
  }
  *store = (Store){0};
  TRY(is_on_host ? DRIVER(cuMemHostAlloc, (void**)&store->data, size, CU_MEMHOSTALLOC_DEVICEMAP)
                 : DRIVER(cuMemAlloc_v2, (CUdeviceptr*)&store->data, size));
  return store->size = size, RUN_DONE;
}

static void start_recording(Recording* own) {
  own->launches.count = own->checks.count = own->last_check = own->scratch_needed = 0;
  own->is_checking = false, own->status = RUN_DONE;
  recording = own;
}

// Up to `end`, or to the last.
static RunStatus record(const Job* job, const Launch* first, const Launch* end, Observer watching) {
  Recording* own = &job->space->recorded;
  start_recording(own);
  for (const Launch* launch = first; launch != end && launch->kernel; ++launch) {
    own->scratch_used = 0;
    if (make_launch(launch, &job->call, job->space->arena.data, job->sizes, watching)) return status_of_error();
  }
  TRY(own->status);
  const size_t verdicts = own->checks.count / 2 * sizeof(int32_t);
  if (own->scratch_needed <= own->scratch.size && verdicts <= own->verdicts.size) {
    return verdicts ? memset(own->verdicts.data, 0, verdicts) : 0, RUN_DONE;
  }
  TRY(grow(&own->scratch, own->scratch_needed, false));
  TRY(grow(&own->verdicts, verdicts, true));
  return record(job, first, end, NULL);
}

// The first failure is the cause: later kernels ran on what it left.
static RunStatus read_verdicts(const Recording* own) {
  for (size_t i = 0; i < own->checks.count; i += 2) {
    if (!((volatile int32_t*)own->verdicts.data)[i / 2]) continue;
    return fail((const char*)own->checks.items[i], "%s", (const char*)own->checks.items[i + 1]);
  }
  return RUN_DONE;
}

// Every kernel stays in bounds whatever its checks find. So the host waits once, and only for the last of those.
static RunStatus launch_all(const Job* job) {
  Workspace* space = job->space;
  const Recording* own = &space->recorded;
  const int64_t *first = own->launches.items, *middle = first + own->last_check;
  TRY(replay(&space->replays[0], first, middle));
  if (own->last_check) TRY(DRIVER(cuEventRecord, space->checked, here.stream));
  TRY(replay(&space->replays[1], middle, first + own->launches.count));
  if (own->last_check) TRY(DRIVER(cuEventSynchronize, space->checked));
  return read_verdicts(own);
}

static RunStatus launch_timed(const Recording* own, CUevent* events) {
  float milliseconds;
  for (int i = 0; i < 2; ++i) TRY(events[i] ? RUN_DONE : DRIVER(cuEventCreate, &events[i], 0));
  TRY(DRIVER(cuEventRecord, events[0], here.stream));
  TRY(launch_each(own->launches.items, own->launches.items + own->launches.count));
  TRY(DRIVER(cuEventRecord, events[1], here.stream));
  TRY(DRIVER(cuEventSynchronize, events[1]));
  TRY(DRIVER(cuEventElapsedTime_v2, &milliseconds, events[0], events[1]));
  card_seconds += milliseconds / 1000;
  return read_verdicts(own);
}

// An observer finds the card idle. `end` moves past each launch that is made.
static RunStatus launch_observed(const Job* job, const Launch** end) {
  CUevent events[2] = {0};
  RunStatus status = DRIVER(cuStreamSynchronize, here.stream);
  while (!status && (*end)->kernel && !(status = record(job, *end, *end + 1, observer))) {
    status = launch_timed(&job->space->recorded, events), ++*end;
  }
  observer(NULL, 0, 0);
  for (int i = 0; i < 2 && events[i]; ++i) driver.cuEventDestroy_v2(events[i]);
  return status;
}

static RunStatus launch_or_undo(const Job* job) {
  const Launch* end = job->schedule->launches;
  if (!observer) TRY(record(job, end, NULL, NULL));
  const RunStatus status = observer ? launch_observed(job, &end) : launch_all(job);
  if (status != RUN_BAD_VALUE) return status;  // After a fault of the card, nothing more can run.
  while (!observer && end->kernel) ++end;
  Recording* own = &job->space->recorded;
  start_recording(own);
  undo_launches(job->schedule, end, &job->call, job->space->arena.data, job->sizes);
  TRY(own->status);
  TRY(launch_each(own->launches.items, own->launches.items + own->launches.count));
  return status;
}

// A port that is not aligned memory of this card is copied: an input before the launches, and an output after them.
static RunStatus stage_and_launch(Job job, const Phase* phase) {
  void *const *given = job.call.ports, *ports[port_count(phase) + 1];
  size_t staged[public_ports() + 1], offsets[public_ports() + 1], size = value_of(job.schedule->arena_size, job.sizes);
  const int64_t* extents = job.call.extents;
  bool waits = here.waits;
  for (int i = 0; i < public_ports(); ++i) {
    const size_t bytes = bytes_of(phase, i, &extents);
    const int card = bytes ? card_of(given[i]) : here.card->number;
    staged[i] = card != here.card->number || (uintptr_t)given[i] % PORT_ALIGNMENT ? bytes : 0;
    offsets[i] = size, size += (staged[i] + STAGED_ALIGNMENT - 1) / STAGED_ALIGNMENT * STAGED_ALIGNMENT;
    waits |= card != here.card->number;
  }
  TRY(grow(&job.space->arena, size, false));
  memcpy(ports, given, port_count(phase) * sizeof *ports);
  for (int i = 0; i < public_ports(); ++i) ports[i] = staged[i] ? job.space->arena.data + offsets[i] : ports[i];
  job.call.ports = ports;
  RunStatus status = RUN_DONE;
  const int inputs = bridge_library_interface.inputs;
  for (int i = 0; !status && i < inputs; ++i) status = copy(ports[i], given[i], staged[i]);
  if (!status) status = launch_or_undo(&job);
  for (int i = inputs; !status && i < public_ports(); ++i) status = copy(given[i], ports[i], staged[i]);
  const CUresult finished = waits ? driver.cuStreamSynchronize(here.stream) : 0;
  return status ? status : checked(finished, "cuStreamSynchronize");
}

static RunStatus launch_on_card(Card* card, const Phase* phase, Call call) {
  const Schedule* schedule = &card->build->schedules[phase - phases];
  int64_t sizes[phase->axes.count + schedule->program.count + 1];
  TRY(find_sizes(phase, schedule, call.extents, sizes));
  call.device = (DLDevice){kDLCUDA, card->number}, call.weights = card->weights;
  Job job = {NULL, schedule, sizes, call};
  TRY(take_workspace(card, &job.space));
  const RunStatus status = stage_and_launch(job, phase);
  keep_workspace(card, job.space);
  return status;
}

RunStatus make_launches(Instance* instance, const Phase* phase, const Call* call) {
  TRY(open_driver());
  TRY(enter_card(instance, card_asked_for(call->ports)));
  return leave_card(launch_on_card(here.card, phase, *call));
}

RunStatus run_phase(Instance* instance, const Phase* phase, int threads, void* const* ports, const int64_t* extents) {
  return execute(instance, &(Call){.ports = ports, .extents = extents, .phase = phase});
}

// It stays NULL where there is no TVM, and then nothing calls `run_for_tvm`.
__attribute__((weak, visibility("default"))) void* TVMFFIEnvGetStream(int32_t device_type, int32_t device);

RunStatus run_for_tvm(Instance* instance, Call call) {
  bridge_library_use_card(call.device.device_id, TVMFFIEnvGetStream(kDLCUDA, call.device.device_id), false);
  return execute(instance, &call);
}
