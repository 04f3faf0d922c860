// Serve one session of an artifact through the C API, on standard input and output. emulator.py is the other end.
//
// A request is an int64 that is 1 for a reset, or 0 followed by each input's shape and bytes. An answer is a status,
// followed by the error's length and text, or else by each output's shape and bytes. Every tensor touches a page
// that cannot be read: at its end, and on every other call at its start.
#include <bridge.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MOST_AXES 16

typedef struct {
  DLTensor tensor;
  int64_t shape[MOST_AXES];
  size_t bytes, mapped;
  char* mapping;
} Guarded;

static void receive(void* to, size_t bytes) {
  if (bytes && !fread(to, bytes, 1, stdin)) exit(0);
}

static BridgeStatus answer(BridgeStatus status) {
  const int64_t fields[] = {status, status ? strlen(bridge_error()) : 0};
  fwrite(fields, sizeof fields, 1, stdout);
  fwrite(bridge_error(), fields[1], 1, stdout);
  return status;
}

static BridgeArgument place(Guarded* own, const BridgePort* port, int at_end) {
  const size_t page = sysconf(_SC_PAGESIZE);
  own->bytes = (port->dtype.bits + 7) / 8;
  for (int axis = 0; axis < port->ndim; ++axis) own->bytes *= own->shape[axis];
  const size_t room = (own->bytes + page - 1) / page * page;
  own->mapping = mmap(NULL, own->mapped = room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (own->mapping == MAP_FAILED || (room && mprotect(own->mapping + page, room, PROT_READ | PROT_WRITE))) abort();
  char* data = own->mapping + page + (at_end ? room - own->bytes : 0);
  own->tensor = (DLTensor){data, {kDLCPU, 0}, port->ndim, port->dtype, own->shape, NULL, 0};
  return (BridgeArgument){port->name, &own->tensor};
}

static void call(BridgeModel* model, BridgeSession* session, int at_end) {
  const int inputs = bridge_input_count(model), outputs = bridge_output_count(model);
  Guarded* own = calloc(inputs + outputs, sizeof *own);
  BridgeArgument arguments[inputs + outputs];
  BridgeStatus status = BRIDGE_OK;
  for (int i = 0; i < inputs; ++i) {
    receive(own[i].shape, sizeof(int64_t) * bridge_input(model, i)->ndim);
    arguments[i] = place(&own[i], bridge_input(model, i), at_end);
    receive(own[i].tensor.data, own[i].bytes);
  }
  for (int i = inputs; i < inputs + outputs && !status; ++i) {
    status = bridge_session_output_shape(session, arguments, inputs, i - inputs, own[i].shape);
    if (!status) arguments[i] = place(&own[i], bridge_output(model, i - inputs), at_end);
  }
  status = answer(status ? status : bridge_session_run(session, arguments, inputs, arguments + inputs, outputs));
  for (int i = inputs; i < inputs + outputs && !status; ++i) {
    fwrite(own[i].shape, sizeof(int64_t), own[i].tensor.ndim, stdout);
    fwrite(own[i].tensor.data, own[i].bytes, 1, stdout);
  }
  for (int i = 0; i < inputs + outputs; ++i) munmap(own[i].mapping, own[i].mapped);
  free(own);
}

int main(int argc, char** argv) {
  BridgeModel* model;
  BridgeSession* session;
  if (argc != 3) return fputs("usage: host ARTIFACT THREADS\n", stderr), 2;
  const BridgeStatus status = bridge_open(argv[1], atoi(argv[2]), &model);
  if (answer(status ? status : bridge_session_open(model, &session))) return 1;
  for (int64_t calls = 0, resets; !fflush(stdout);) {
    receive(&resets, sizeof resets);
    if (resets) {
      answer(bridge_session_reset(session));
    } else {
      call(model, session, ++calls % 2);
    }
  }
  return 1;
}
