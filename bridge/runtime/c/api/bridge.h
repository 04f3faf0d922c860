// Run a tvm-qnn-bridge artifact from C or C++, on Linux, with neither Python nor TVM.
//
// Compile the .c files of this folder into your program. They need DLPack's header and OpenSSL's libcrypto:
//
//   cc -O2 main.c $API/*.c -I$API -I$DLPACK/include -lcrypto -lpthread -ldl
//
// They run the artifacts of format 2. An artifact is machine code: open only those
// that you trust. tutorials/c has a whole program.
#ifndef BRIDGE_H_
#define BRIDGE_H_

#include <dlpack/dlpack.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  BRIDGE_OK = 0,
  BRIDGE_INPUT_ERROR = 1,     // An argument or a tensor has the wrong name, shape, type or value.
  BRIDGE_ARTIFACT_ERROR = 2,  // The file cannot be read or loaded, is damaged, or has been written over.
  BRIDGE_TARGET_ERROR = 3,    // The model was not compiled for this machine.
  BRIDGE_MEMORY_ERROR = 4,
} BridgeStatus;

// The cause and the remedy of the calling thread's last failure. The text is valid until its next.
const char* bridge_error(void);

typedef struct BridgeModel BridgeModel;

// Verifies the artifact's checksums, takes the best of its targets that this CPU runs, and maps its weights.
// `*model` is NULL after a failure.
//
// One call uses up to `threads` threads. 0 takes TVM_NUM_THREADS, else OMP_NUM_THREADS, else the physical cores
// within the process's CPU quota. All models share one pool of workers.
//
// The weights are read from the file for as long as the model is open. It may be deleted, or replaced by a rename.
// It must not be written over.
BridgeStatus bridge_open(const char* path, int threads, BridgeModel** model);

// No call of the model may be in flight. NULL is allowed.
void bridge_close(BridgeModel* model);

// How many threads a call uses at most.
int bridge_threads(const BridgeModel* model);

// An input or an output. It is valid until the model is closed.
typedef struct {
  const char* name;  // In UTF-8. The outputs are output_0, output_1, ...
  DLDataType dtype;
  int32_t ndim;
  const int64_t* shape;  // For an open axis, it has the size of the example that the model was imported with.
} BridgePort;

int bridge_input_count(const BridgeModel* model);
int bridge_output_count(const BridgeModel* model);
// These two give NULL for an index out of range.
const BridgePort* bridge_input(const BridgeModel* model, int index);
const BridgePort* bridge_output(const BridgeModel* model, int index);

// If the axis is open, so that its size varies from call to call: its name, or its formula. Else NULL.
// `port` is one that the functions above gave for this model.
const char* bridge_axis(const BridgeModel* model, const BridgePort* port, int axis);

typedef struct {
  const char* name;
  const DLTensor* tensor;
} BridgeArgument;

// Writes the shape that output `index` has for these inputs to `shape`, which needs room for the port's `ndim`.
// The inputs' data is not read, and may be NULL.
BridgeStatus bridge_output_shape(const BridgeModel* model, const BridgeArgument* inputs, int input_count, int index,
                                 int64_t* shape);

// Reads the inputs and fills the outputs. All the memory is the caller's, and is used where it lies.
//
// Give every input and every output once, in any order, with its port's dtype and shape. With open axes, an
// output has the shape that bridge_output_shape gives. Each tensor must be on kDLCPU, contiguous, and aligned to its
// element's size; 64 bytes is faster. No output may overlap another tensor.
// After a failure, the outputs hold no result, and the model can be run again.
//
// A model for CUDA takes tensors on kDLCUDA too. It runs on the card of the first such tensor, on the legacy default
// stream, and returns when the card has finished.
//
// Any number of threads may run one model at once. So may a forked child, unless the model is for CUDA.
BridgeStatus bridge_run(BridgeModel* model, const BridgeArgument* inputs, int input_count,
                        const BridgeArgument* outputs, int output_count);

// A model that keeps state from one call to the next, as a decoder does, runs only in a session. Any other can too.
int bridge_keeps_state(const BridgeModel* model);

// One stream's state, which starts as it was when the model was imported. Sessions share their model's weights, and
// each can run on a thread of its own. Close them before the model. `*session` is NULL after a failure.
typedef struct BridgeSession BridgeSession;
BridgeStatus bridge_session_open(BridgeModel* model, BridgeSession** session);
// NULL is allowed.
void bridge_session_close(BridgeSession* session);
// Goes back to the start, and keeps the memory.
BridgeStatus bridge_session_reset(BridgeSession* session);
// As bridge_output_shape and bridge_run, for the session's next call. A call that fails leaves the state as it was.
BridgeStatus bridge_session_output_shape(BridgeSession* session, const BridgeArgument* inputs, int input_count,
                                         int index, int64_t* shape);
BridgeStatus bridge_session_run(BridgeSession* session, const BridgeArgument* inputs, int input_count,
                                const BridgeArgument* outputs, int output_count);

#ifdef __cplusplus
}
#endif

#endif
