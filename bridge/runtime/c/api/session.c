// Sessions. That of a model with no state only passes its calls on.
#include "internal.h"

#include <stdlib.h>

static BridgeStatus no_session(void) {
  return bridge_fail(BRIDGE_INPUT_ERROR, "The session is NULL. Check what bridge_session_open returned.");
}

int bridge_keeps_state(const BridgeModel* model) { return model->keeps_state; }

BridgeStatus bridge_session_open(BridgeModel* model, BridgeSession** opened) {
  if (opened) *opened = NULL;
  if (!model || !opened) {
    return bridge_fail(BRIDGE_INPUT_ERROR, "bridge_session_open needs a model and a place for the session.");
  }
  BridgeSession* session = calloc(1, sizeof *session);
  if (!session || (model->keeps_state && !(session->state = model->session_open(model->instance)))) {
    return free(session), bridge_fail(BRIDGE_MEMORY_ERROR, "There is not enough memory.");
  }
  session->model = model;
  *opened = session;
  return BRIDGE_OK;
}

void bridge_session_close(BridgeSession* session) {
  if (session && session->state) session->model->session_close(session->state);
  free(session);
}

BridgeStatus bridge_session_reset(BridgeSession* session) {
  if (!session) return no_session();
  if (!session->state || !session->model->session_reset(session->state)) return BRIDGE_OK;
  return bridge_fail(BRIDGE_INPUT_ERROR, "%s.", session->model->error());
}

BridgeStatus bridge_session_output_shape(BridgeSession* session, const BridgeArgument* inputs, int input_count,
                                         int index, int64_t* shape) {
  return session ? bridge_shape_in(session->model, session->state, inputs, input_count, index, shape) : no_session();
}

BridgeStatus bridge_session_run(BridgeSession* session, const BridgeArgument* inputs, int input_count,
                                const BridgeArgument* outputs, int output_count) {
  if (!session) return no_session();
  return bridge_run_in(session->model, session->state, inputs, input_count, outputs, output_count);
}
