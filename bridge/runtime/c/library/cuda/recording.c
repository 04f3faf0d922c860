// The functions that the host's part of a kernel calls. See targets/passes/record_launches.py.
#include <stdlib.h>
#include <string.h>

#include "card.h"

#define SCRATCH_ALIGNMENT 256

_Thread_local Recording* recording;

bool append(Words* words, const int64_t* items, size_t count) {
  if (words->count + count > words->room) {
    const size_t room = 2 * (words->count + count);
    int64_t* larger = realloc(words->items, room * sizeof *larger);
    if (!larger) return false;
    words->items = larger, words->room = room;
  }
  if (count) memcpy(words->items + words->count, items, count * sizeof *items);
  return words->count += count, true;
}

static void note(Words* words, const int64_t* items, size_t count) {
  if (!append(words, items, count)) recording->status = fail("MemoryError", "There is not enough memory");
}

// Its `count` arguments follow.
int bridge_launch(int64_t module, int64_t kernel, int64_t blocks, int64_t x, int64_t y, int64_t z, int64_t shared,
                  int64_t count) {
  Function* function = &here.card->modules[module].functions[kernel];
  if (shared && !function->may_use_shared && !recording->status) {
    recording->status = DRIVER(cuFuncSetAttribute, function->handle, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared);
    function->may_use_shared = !recording->status;
  }
  if (blocks > INT32_MAX) recording->status = fail("IndexError", "The inputs are too large. Give smaller ones");
  note(&recording->launches, (int64_t[]){(int64_t)function->handle, blocks, x, y, z, shared, count}, 7);
  if (recording->is_checking) recording->last_check = recording->launches.count + count;
  return recording->is_checking = false;
}

int bridge_pass_number(int64_t bits) { return note(&recording->launches, &bits, 1), 0; }

int bridge_pass_pointer(void* data) { return bridge_pass_number((int64_t)data); }

// Where the next launch leaves a 1, if the call is to fail with this error.
int32_t* bridge_verdict(const char* kind, const char* message) {
  const size_t number = recording->checks.count / 2;
  note(&recording->checks, (int64_t[]){(int64_t)kind, (int64_t)message}, 2);
  recording->is_checking = true;
  return (int32_t*)recording->verdicts.data + number;
}

// Past the end, it gives an address that is never used: the call is recorded again, with more.
static void* take_scratch(int device_type, int device, uint64_t size, int dtype_code, int dtype_bits) {
  const uintptr_t start = recording->scratch.size ? (uintptr_t)recording->scratch.data : SCRATCH_ALIGNMENT;
  const size_t offset = recording->scratch_used;
  recording->scratch_used += (size / SCRATCH_ALIGNMENT + 1) * SCRATCH_ALIGNMENT;
  if (recording->scratch_used > recording->scratch_needed) recording->scratch_needed = recording->scratch_used;
  return (void*)(start + offset);
}

static int return_scratch(int device_type, int device, void* start) { return 0; }

void* (*__TVMBackendAllocWorkspace)(int, int, uint64_t, int, int) = take_scratch;
int (*__TVMBackendFreeWorkspace)(int, int, void*) = return_scratch;
