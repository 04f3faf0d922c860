// What the parts of an artifact's library share. The compiler generates the tables, and links them with these files.
#ifndef BRIDGE_LIBRARY_H_
#define BRIDGE_LIBRARY_H_

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <tvm/ffi/c_api.h>

#include "../format2.h"

#define CACHE_LINE 64
#define COUNT(array) (sizeof(array) / sizeof *(array))

// What depends on a call's open axes is a list of values: the axes' sizes, and then one for each step. In the tables
// below, a negative number stands for the value whose position is its complement.
typedef struct {
  enum { NUMBER, SUM, PRODUCT, QUOTIENT, LARGER } kind;
  int64_t a, b;  // The positions of earlier values, or the number.
} Step;

typedef struct {
  int32_t count;
  const Step* steps;
} Program;

static inline int64_t value_of(int64_t entry, const int64_t* values) { return entry < 0 ? values[~entry] : entry; }

typedef struct {
  int64_t value;
  const char* text;
} Extent;

typedef struct {
  const char* text;
  int64_t violation;
  const int32_t* axes;  // The values that it depends on, up to a 0.
} Condition;

typedef struct {
  int32_t count;
  const char* const* names;
  const Extent* extents;        // Of all the ports, end to end.
  const Condition* conditions;  // Up to one with no text.
  Program program;
} OpenAxes;

// One of the model's functions. A model with no state has one.
typedef struct {
  const Port* ports;  // The inputs, the outputs, the state that it reads, and the state that it leaves.
  int32_t reads, leaves;
  const bool* stays;  // For each that it leaves: whether that is in the memory of the one that it reads.
  int32_t stage;      // As in relay_ops/ir/state.py. The phases are in its order.
  OpenAxes axes;
} Phase;

// Up to one with no ports.
extern const Phase phases[];

static inline int public_ports(void) { return bridge_library_interface.inputs + bridge_library_interface.outputs; }
static inline int port_count(const Phase* phase) { return public_ports() + phase->reads + phase->leaves; }

enum { SIZE = -1, WEIGHTS, ARENA, PORTS };

typedef struct {
  int32_t memory;  // WEIGHTS, ARENA, or PORTS plus a port's number. For SIZE, the offset is the argument.
  int64_t offset;
  DLDataType dtype;
  int32_t ndim;
  const int64_t* shape;
} Argument;

typedef int Kernel(void* unused, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result);

typedef struct {
  Kernel* kernel;
  int32_t count, outputs;
  const Argument* arguments;
  const Argument* undoing;  // For a launch that writes over state: the arguments with which it puts that back.
} Launch;

typedef struct {
  int64_t arena_size;
  const Launch* launches;  // Up to one with no kernel.
  Program program;
} Schedule;

// Some of the kernels for a card.
typedef struct {
  const char* source;
  const char* const* options;  // For NVRTC, up to a NULL.
  const char *cubin, *ptx;     // Both are NULL if the source was not compiled. The second is, if no card needs it.
  const char* const* kernels;  // Their names, up to a NULL.
} DeviceCode;

// The model as it was compiled for one target.
typedef struct {
  const char* target;
  const char* const* features;  // By LLVM's names, up to a NULL.
  const Schedule* schedules;    // One for each phase.
  int32_t arch;                 // 90 for sm_90.
  const DeviceCode* codes;      // Up to one with no source.
} TargetBuild;

// The best first, up to one with no target.
extern const TargetBuild builds[];

// One thread's part in a call.
typedef struct {
  _Alignas(CACHE_LINE) atomic_int claimed;  // How many of its chunks of the current loop are taken.
  _Alignas(CACHE_LINE) struct Block* scratch;
} Seat;

typedef struct {
  Launcher launch;
  int size;
  Seat* seats;
} Team;

// cpu/team.c. The calling thread's kernels use this team, until it is NULL again.
void use_team(const Team* team);
void free_scratch(Seat* seat);

// sizes.c. The first checks a call, and gives the size of each axis. With no extents, they are the example's.
RunStatus find_axes(const Phase* phase, const int64_t* extents, int64_t* axes);
// Checks a call too, and completes the extents of all the ports. An axis that only UNSTATED state has is 0.
enum { UNSTATED = -1 };
RunStatus find_extents(const Phase* phase, int64_t* extents);
int extents_before(const Phase* phase, int port);
// Moves past the port's extents. With none, they are the example's.
size_t bytes_of(const Phase* phase, int port, const int64_t** extents);
// `values` begins with the axes. False if a value is too large.
bool evaluate(Program program, int axes, int64_t* values);

// execute.c
typedef struct {
  DLDevice device;
  char *weights, *arena;  // With no arena, the instance gives one.
  void* const* ports;
  Launcher launch;
  int threads;
  const int64_t* extents;
  const Phase* phase;  // NULL outside a session.
} Call;

struct Instance {
  const TargetBuild* build;
  const Pool* pool;
  int cores;
  void* mapping;
  size_t mapped;
  char* weights;
  int64_t weights_size;
  atomic_int file;
  _Atomic int64_t file_size, file_modified;
  _Atomic(struct Workspace*) idle[256];
  _Atomic(struct Card*) cards[64];
};

extern _Thread_local Observer observer;
RunStatus execute(Instance* instance, const Call* call);
// `sizes` gets the axes, and then the values of the schedule's program.
RunStatus find_sizes(const Phase* phase, const Schedule* schedule, const int64_t* extents, int64_t* sizes);
int make_launch(const Launch* launch, const Call* call, char* arena, const int64_t* sizes, Observer watching);
// Puts back the state that the launches before `end` wrote over.
void undo_launches(const Schedule* schedule, const Launch* end, const Call* call, char* arena, const int64_t* sizes);
bool file_changed(const Instance* instance);
RunStatus refuse_state(void);

// A library has the files of either cpu/ or cuda/, which define the rest.
RunStatus make_launches(Instance* instance, const Phase* phase, const Call* call);
RunStatus run_phase(Instance* instance, const Phase* phase, int threads, void* const* ports, const int64_t* extents);
// On the threads or the stream that a TVM host has set up.
RunStatus run_for_tvm(Instance* instance, Call call);
void release_device(Instance* instance);

typedef struct {
  char* data;
  size_t size;
} Store;

// A session's home is the device that has its state. These two go around each of its calls.
struct Home;
RunStatus enter_home(Instance* instance, struct Home** home, void* const* ports);
RunStatus leave_home(struct Home* home, RunStatus status);
// Keeps what the store holds.
bool reserve_state(Store* store, size_t size);
bool clear_state(Store* store, size_t size);
void release_state(Instance* instance, struct Home* home, Store* stores, int count);

// errors.c. A kind is the name of a Python exception, as in TVM.
__attribute__((format(printf, 2, 3))) RunStatus fail(const char* kind, const char* format, ...);
RunStatus status_of_error(void);
extern _Thread_local const char* error_kind;

#endif
