// Memory on a card that outlasts a call: a session's state, and a loader's tensors.
#include <stdlib.h>

#include "card.h"

struct Home {
  Card* card;
  CUevent done;  // The session's last call. The next may be on another stream.
};

RunStatus enter_home(Instance* instance, struct Home** place, void* const* ports) {
  TRY(open_driver());
  if (!*place && !(*place = calloc(1, sizeof **place))) return fail("MemoryError", "There is not enough memory");
  struct Home* home = *place;
  const int number = card_asked_for(ports);
  if (home->card && number >= 0 && number != home->card->number) {
    return fail("IndexError", "The session's state is on card %d, and this call's inputs are on card %d. Give each "
                "card a session of its own", home->card->number, number);
  }
  TRY(enter_card(instance, home->card ? home->card->number : number));
  const RunStatus status = home->done ? DRIVER(cuStreamWaitEvent, here.stream, home->done, 0)
                                      : DRIVER(cuEventCreate, &home->done, CU_EVENT_DISABLE_TIMING);
  return status == RUN_DONE ? home->card = here.card, status : leave_card(status);
}

RunStatus leave_home(struct Home* home, RunStatus status) {
  driver.cuEventRecord(home->done, here.stream);
  return leave_card(status);
}

// It doubles, so a stream of calls waits for the card a few times in all.
bool reserve_state(Store* store, size_t size) {
  if (size < store->size) return true;
  Store larger = {NULL, (2 * size | 0xFFF) + 1};
  if (driver.cuMemAlloc_v2((CUdeviceptr*)&larger.data, larger.size)) return false;
  if (store->size && (copy(larger.data, store->data, store->size) || driver.cuStreamSynchronize(here.stream))) {
    return driver.cuMemFree_v2((CUdeviceptr)larger.data), false;
  }
  if (store->size) driver.cuMemFree_v2((CUdeviceptr)store->data);
  return *store = larger, true;
}

bool clear_state(Store* store, size_t size) {
  return !size || !driver.cuMemsetD8Async((CUdeviceptr)store->data, 0, size, here.stream);
}

void release_state(Instance* instance, struct Home* home, Store* stores, int count) {
  if (home && home->card && push_context(home->card)) {
    driver.cuEventSynchronize(home->done);
    driver.cuEventDestroy_v2(home->done);
    for (Store* store = stores; store < stores + count; ++store) {
      if (store->size) driver.cuMemFree_v2((CUdeviceptr)store->data);
    }
    pop_context();
  }
  free(home);
}

void* bridge_library_card_allocate(Instance* instance, int64_t size) {
  CUdeviceptr data = 0;
  if (open_driver() || enter_card(instance, here.number)) return NULL;
  return leave_card(DRIVER(cuMemAlloc_v2, &data, size ? size : 1)) ? NULL : (void*)data;
}

void bridge_library_card_free(Instance* instance, int card, void* data) {
  if (!push_context(instance->cards[card])) return;
  driver.cuMemFree_v2((CUdeviceptr)data);
  pop_context();
}

RunStatus bridge_library_card_copy(Instance* instance, void* to, const void* from, int64_t size) {
  TRY(open_driver());
  TRY(enter_card(instance, here.number));
  const RunStatus status = copy(to, from, size);
  return leave_card(status ? status : DRIVER(cuStreamSynchronize, here.stream));
}
