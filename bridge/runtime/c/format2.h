// What the library of a format 2 artifact exports. Stored artifacts depend on it: add to it, and change nothing.
// Programs use api/bridge.h; this is for that loader and for bridge/runtime/native.py.
#ifndef BRIDGE_FORMAT2_H_
#define BRIDGE_FORMAT2_H_

#include <dlpack/dlpack.h>
#include <stdint.h>

// model.so is the ELF file, then the weights, then this. An ELF file for a second architecture may come before the
// weights. It ends in a footer too, whose offset is its own.
#define FOOTER_MAGIC "tvmqnn02"
#define SECOND_MAGIC "tvmqnn+1"
typedef struct {
  int64_t weights_offset;
  char magic[8];
} Footer;

typedef enum { RUN_DONE, RUN_BAD_VALUE, RUN_FAILED, RUN_FILE_CHANGED, RUN_NO_MEMORY, RUN_NO_CARD } RunStatus;

typedef struct {
  const char* name;
  DLDataType dtype;
  int32_t ndim;
  const int64_t* shape;
} Port;

typedef struct {
  int32_t device_type, inputs, outputs;
  const Port* ports;  // The inputs, then the outputs.
} Interface;

// The body of a parallel loop, and the function that runs one, as TVM declares them.
typedef struct {
  void* unused;
  int32_t count;
} Group;
typedef int (*Lambda)(int number, Group* group, void* closure);
typedef int (*Launcher)(Lambda lambda, void* closure, int count);

typedef struct {
  // Calls `lambda` for number 0, and for as many of the others as there are free workers to take them in time.
  Launcher launch;
  // Around a whole call. Callers and workers together keep no more than `cores` busy.
  void (*enter)(int cores);
  void (*leave)(void);
} Pool;

// Called before each launch, and once more after the last, with no arguments. The outputs come last.
typedef void (*Observer)(const DLTensor* arguments, int count, int outputs);

typedef struct Instance Instance;
typedef struct Session Session;

#pragma GCC visibility push(default)
extern const Interface bridge_library_interface;
// Every library has a pool. A loader keeps the first library loaded, and gives that one's pool to all.
extern const Pool bridge_library_pool;

// The best build that this CPU runs, or -1.
int bridge_library_choose(void);
// Maps the weights. Returns NULL if it cannot.
Instance* bridge_library_open(int build, int file, int64_t offset, int64_t size, const Pool* pool, int cores);
// From now on, a run fails if the file has another size or another time of modification, in nanoseconds.
void bridge_library_watch(Instance* instance, int file, int64_t size, int64_t modified);
// `tensors` has the data of each port. Any number of threads may run one instance at once.
RunStatus bridge_library_run(Instance* instance, int threads, void* const* tensors);
void bridge_library_close(Instance* instance);

// Only libraries that may have open axes export these three. A port's own shape is then that of the example, which
// `bridge_library_run` takes. `extents` is the shapes of all the ports, end to end.
// The name of an open axis, or its formula. NULL for a fixed one.
const char* bridge_library_axis(int port, int axis);
// Checks the inputs' extents, and fills in the outputs'.
RunStatus bridge_library_shapes(int64_t* extents);
// Only the inputs' extents are read.
RunStatus bridge_library_run_shaped(Instance* instance, int threads, void* const* tensors, const int64_t* extents);

// Libraries from before there was state export none of these. A model that keeps some runs only in a session.
extern const int bridge_library_keeps_state;
// Returns NULL if it cannot. The instance must outlive it.
Session* bridge_library_session_open(Instance* instance);
// As `bridge_library_shapes`, for the session's next call.
RunStatus bridge_library_session_shapes(Session* session, int64_t* extents);
// The outputs' extents are read too. Unless it gives RUN_DONE, the state stays as it was.
RunStatus bridge_library_session_run(Session* session, int threads, void* const* tensors, const int64_t* extents);
RunStatus bridge_library_session_reset(Session* session);
void bridge_library_session_close(Session* session);

// Only libraries that drive a card by themselves export these. A tensor may then be the host's or any card's.
// The best build for a card, or -1. A negative `*card` becomes the thread's current card, or else the first that fits.
int bridge_library_choose_card(int* card);
// Where the calling thread's calls run. With a negative card, that is where the first tensor on a card is, or else as
// above. Unless they are to wait, or have a tensor on the host, they return once their work is on the stream.
void bridge_library_use_card(int card, void* stream, int waits);
// For tensors on the thread's card. The first returns NULL if it cannot, and the last waits for its copy.
void* bridge_library_card_allocate(Instance* instance, int64_t size);
void bridge_library_card_free(Instance* instance, int card, void* data);
RunStatus bridge_library_card_copy(Instance* instance, void* to, const void* from, int64_t size);
// The seconds that a card has spent on the launches that the calling thread's observer was told of.
double bridge_library_card_clock(void);

// These two are the calling thread's.
const char* bridge_library_error(void);
void bridge_library_observe(Observer observer);
#pragma GCC visibility pop

#endif
