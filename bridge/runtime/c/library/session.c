// One stream's state, and the phase of the model that each of its calls takes.
//
// A call writes each tensor of the next state into spare memory, past the end of the tensor that it grows from, or
// by a launch that can be undone. So until the call has succeeded, the state is what it was.
#include <stdlib.h>
#include <string.h>

#include "library.h"

struct Session {
  Instance* instance;
  struct Home* home;
  atomic_bool is_busy;
  const Phase* last;  // Of the last call, or NULL.
  int64_t* extents;   // Of the state's tensors, end to end.
  int count;
  Store stores[][2];  // For each tensor, its memory and the spare.
};

static int state_extents(const Phase* phase) {
  return extents_before(phase, port_count(phase)) - extents_before(phase, port_count(phase) - phase->leaves);
}

Session* bridge_library_session_open(Instance* instance) {
  int count = 0, ranks = 1;
  for (const Phase* phase = phases; phase->ports; ++phase) {
    if (phase->leaves > count) count = phase->leaves;
    if (state_extents(phase) > ranks) ranks = state_extents(phase);
  }
  Session* session = calloc(1, sizeof *session + count * sizeof *session->stores);
  int64_t* extents = calloc(ranks, sizeof *extents);
  if (!session || !extents) return free(session), free(extents), fail("MemoryError", "There is not enough memory"), NULL;
  session->instance = instance, session->extents = extents, session->count = count;
  return session;
}

void bridge_library_session_close(Session* session) {
  release_state(session->instance, session->home, *session->stores, 2 * session->count);
  free(session->extents);
  free(session);
}

static int most_extents(void) {
  int most = 0;
  for (const Phase* phase = phases; phase->ports; ++phase) {
    if (extents_before(phase, port_count(phase)) > most) most = extents_before(phase, port_count(phase));
  }
  return most + 1;
}

static bool takes(const Phase* phase, const Session* session, const int64_t* given, int64_t* extents) {
  const int first = extents_before(phase, public_ports()), end = extents_before(phase, public_ports() + phase->reads);
  memcpy(extents, given, extents_before(phase, bridge_library_interface.inputs) * sizeof *extents);
  for (int at = first; at < end; ++at) extents[at] = session->last ? session->extents[at - first] : UNSTATED;
  return find_extents(phase, extents) == RUN_DONE;
}

// Also gives the extents of all its ports. NULL if no phase takes these inputs.
static const Phase* choose(const Session* session, const int64_t* given, int64_t* extents) {
  const int wanted = session->last ? session->last->stage + 1 : 0;
  const Phase* usual = phases;
  for (const Phase* phase = phases; phase->ports && phase->stage <= wanted; ++phase) {
    if (phase->stage > usual->stage) usual = phase;
  }
  for (const Phase* phase = usual; phase == usual || (phase->ports && phase->stage == usual->stage); ++phase) {
    if (takes(phase, session, given, extents)) return phase;
    if (phase->stage > wanted) break;
  }
  return takes(usual, session, given, extents), NULL;  // Its reason is the one to give.
}

static RunStatus step(Session* session, int threads, void* const* tensors, const int64_t* given) {
  int64_t extents[most_extents()];
  const Phase* phase = choose(session, given, extents);
  if (!phase) return RUN_BAD_VALUE;
  const int first = public_ports(), public_extents = extents_before(phase, first);
  if (memcmp(extents, given, public_extents * sizeof *given)) {
    return fail("IndexError", "The outputs do not have the shapes that this call of the session gives them");
  }
  void* ports[port_count(phase) + 1];
  void **reads = ports + first, **leaves = reads + phase->reads;
  memcpy(ports, tensors, first * sizeof *ports);
  const int64_t* shape = extents + public_extents;
  bool has_room = true;
  for (int i = 0; i < phase->reads && has_room; ++i) {
    const size_t size = bytes_of(phase, first + i, &shape);
    has_room = reserve_state(session->stores[i], size);
    if (has_room && !session->last) has_room = clear_state(session->stores[i], size);
  }
  const int64_t* left = shape;
  for (int i = 0; i < phase->leaves && has_room; ++i) {
    Store* store = &session->stores[i][i < phase->reads && !phase->stays[i]];
    has_room = reserve_state(store, bytes_of(phase, first + phase->reads + i, &shape));
    leaves[i] = store->data;
  }
  if (!has_room) return fail("MemoryError", "There is not enough memory for the session's state");
  for (int i = 0; i < phase->reads; ++i) reads[i] = session->stores[i]->data;

  const RunStatus status = run_phase(session->instance, phase, threads, ports, extents);
  if (status != RUN_DONE) return status;
  for (int i = 0; i < phase->leaves; ++i) {
    Store *pair = session->stores[i], old = pair[0];
    if (leaves[i] != old.data) pair[0] = pair[1], pair[1] = old;
  }
  memcpy(session->extents, left, (shape - left) * sizeof *left);
  session->last = phase;
  return RUN_DONE;
}

static RunStatus occupy(Session* session) {
  if (!atomic_exchange(&session->is_busy, true)) return RUN_DONE;
  return fail("IndexError", "The session is in the middle of another call. Give each thread a session of its own");
}

static RunStatus vacate(Session* session, RunStatus status) { return session->is_busy = false, status; }

RunStatus bridge_library_session_shapes(Session* session, int64_t* given) {
  if (occupy(session)) return RUN_BAD_VALUE;
  int64_t extents[most_extents()];
  const Phase* phase = choose(session, given, extents);
  if (phase) memcpy(given, extents, extents_before(phase, public_ports()) * sizeof *given);
  return vacate(session, phase ? RUN_DONE : RUN_BAD_VALUE);
}

RunStatus bridge_library_session_run(Session* session, int threads, void* const* tensors, const int64_t* extents) {
  if (occupy(session)) return RUN_BAD_VALUE;
  RunStatus status = enter_home(session->instance, &session->home, tensors);
  if (status == RUN_DONE) status = leave_home(session->home, step(session, threads, tensors, extents));
  return vacate(session, status);
}

RunStatus bridge_library_session_reset(Session* session) {
  if (occupy(session)) return RUN_BAD_VALUE;
  session->last = NULL;
  return vacate(session, RUN_DONE);
}
