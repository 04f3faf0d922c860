// A session's state in the CPU's memory.
#include <string.h>
#include <sys/mman.h>

#include "../library.h"

RunStatus enter_home(Instance* instance, struct Home** home, void* const* ports) { return RUN_DONE; }

RunStatus leave_home(struct Home* home, RunStatus status) { return status; }

// Growing remaps the pages and copies nothing. Those that are not yet written take no memory.
bool reserve_state(Store* store, size_t size) {
  if (size < store->size) return true;
  size = (2 * size | 0xFFF) + 1;
  char* data = store->size ? mremap(store->data, store->size, size, MREMAP_MAYMOVE)
                           : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data != MAP_FAILED) *store = (Store){data, size};
  return data != MAP_FAILED;
}

bool clear_state(Store* store, size_t size) { return memset(store->data, 0, size), true; }

void release_state(Instance* instance, struct Home* home, Store* stores, int count) {
  for (Store* store = stores; store < stores + count; ++store) {
    if (store->size) munmap(store->data, store->size);
  }
}
