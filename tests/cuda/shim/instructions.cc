// PTX instructions, element by element as the PTX ISA manual defines them.
#include <cmath>
#include <cstring>

#include "machine.h"
// After the standard headers, whose names it would change.
#include "device.h"

using namespace shim;

namespace {
int element(const int* registers, int i, bool is_signed) {
  const unsigned byte = unsigned(registers[i / 4]) >> (8 * (i % 4)) & 255;
  return is_signed ? int8_t(byte) : int(byte);
}

template <class Operands>
Operands& of(void** lanes, int lane) {
  if (!lanes[lane]) fail("a warp-wide instruction needs a lane that does not exist");
  return *static_cast<Operands*>(lanes[lane]);
}

struct Exchange {
  uint64_t given, taken;
  int lane;
};

struct Matrices {
  const char* row;
  int words[4];
};

// "Matrix Fragments for mma.m16n8k32", for .s8 and .u8.
struct Fragments {
  bool a_signed, b_signed;
  int a[4], b[2], c[4];
};

void multiply(void** lanes) {
  int A[16][32], B[32][8];
  for (int laneid = 0; laneid < kWarp; ++laneid) {
    const Fragments& own = of<Fragments>(lanes, laneid);
    const int groupID = laneid >> 2, threadID_in_group = laneid % 4;
    for (int i = 0; i < 16; ++i) {
      const int row = i < 4 || (8 <= i && i < 12) ? groupID : groupID + 8;
      A[row][threadID_in_group * 4 + (i & 3) + (i >= 8 ? 16 : 0)] = element(own.a, i, own.a_signed);
    }
    for (int i = 0; i < 8; ++i) {
      B[threadID_in_group * 4 + (i & 3) + (i >= 4 ? 16 : 0)][groupID] = element(own.b, i, own.b_signed);
    }
  }
  for (int laneid = 0; laneid < kWarp; ++laneid) {
    for (int i = 0; i < 4; ++i) {
      const int row = (laneid >> 2) + (i >= 2 ? 8 : 0), col = laneid % 4 * 2 + (i & 1);
      unsigned total = of<Fragments>(lanes, laneid).c[i];
      for (int k = 0; k < 32; ++k) total += A[row][k] * B[k][col];
      of<Fragments>(lanes, laneid).c[i] = total;
    }
  }
}

// "Matrix Fragments for mma.m16n8k16 with floating point type".
struct HalfFragments {
  bool is_bfloat;
  int a[4], b[2];
  float c[4];
};

float real(const int* registers, int i, bool is_bfloat) {
  const unsigned short bits = unsigned(registers[i / 2]) >> (16 * (i % 2));
  return is_bfloat ? __builtin_bit_cast(float, unsigned(bits) << 16) : float(__builtin_bit_cast(_Float16, bits));
}

void multiply_halves(void** lanes) {
  double A[16][16], B[16][8];
  for (int laneid = 0; laneid < kWarp; ++laneid) {
    const HalfFragments& own = of<HalfFragments>(lanes, laneid);
    const int groupID = laneid >> 2, threadID_in_group = laneid % 4;
    for (int i = 0; i < 8; ++i) {
      const int row = i < 2 || (4 <= i && i < 6) ? groupID : groupID + 8;
      A[row][threadID_in_group * 2 + (i & 1) + (i >= 4 ? 8 : 0)] = real(own.a, i, own.is_bfloat);
    }
    for (int i = 0; i < 4; ++i) {
      B[threadID_in_group * 2 + (i & 1) + (i >= 2 ? 8 : 0)][groupID] = real(own.b, i, own.is_bfloat);
    }
  }
  for (int laneid = 0; laneid < kWarp; ++laneid) {
    for (int i = 0; i < 4; ++i) {
      const int row = (laneid >> 2) + (i >= 2 ? 8 : 0), col = laneid % 4 * 2 + (i & 1);
      double total = of<HalfFragments>(lanes, laneid).c[i];
      for (int k = 0; k < 16; ++k) total += A[row][k] * B[k][col];
      of<HalfFragments>(lanes, laneid).c[i] = total;
    }
  }
}

// Threads 0-7 give the rows of the first matrix, 8-15 those of the second, and so on. Four threads share a row.
void distribute(void** lanes) {
  for (int matrix = 0; matrix < 4; ++matrix) {
    for (int row = 0; row < 8; ++row) {
      const char* start = of<Matrices>(lanes, 8 * matrix + row).row;
      for (int part = 0; part < 4; ++part) {
        memcpy(&of<Matrices>(lanes, 4 * row + part).words[matrix], start + 4 * part, 4);
      }
    }
  }
}
}  // namespace

uint64_t shim::exchange(uint64_t bits, int lane) {
  Exchange own = {bits, 0, lane};
  auto swap = [](void** lanes) {
    for (int lane = 0; lane < kWarp && lanes[lane]; ++lane) {
      Exchange& each = of<Exchange>(lanes, lane);
      each.taken = lanes[each.lane] ? of<Exchange>(lanes, each.lane).given : ~0UL;  // Undefined: NaN will show.
    }
  };
  with_warp(swap, &own);
  return own.taken;
}

namespace ptx {
void add_rn_f32(float& d, float a, float b) { d = a + b; }
void sub_rn_f32(float& d, float a, float b) { d = a - b; }
void mul_rn_f32(float& d, float a, float b) { d = a * b; }
void div_rn_f32(float& d, float a, float b) { d = a / b; }
void fma_rn_f32(float& d, float a, float b, float c) { d = std::fma(a, b, c); }
void sqrt_rn_f32(float& d, float a) { d = std::sqrt(a); }
void ex2_approx_ftz_f32(float& d, float a) { d = a < -126 ? 0 : std::exp2(a); }

void cvt_f32_f16(float& d, unsigned short a) { d = __builtin_bit_cast(_Float16, a); }
void cvt_rn_f16_f32(unsigned short& d, float a) { d = __builtin_bit_cast(unsigned short, _Float16(a)); }

void cvt_rn_bf16_f32(unsigned short& d, float a) {
  const unsigned bits = __builtin_bit_cast(unsigned, a);
  d = a != a ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// The first source goes to the upper half.
static int packed(void (*convert)(unsigned short&, float), float a, float b) {
  unsigned short upper, lower;
  return convert(upper, a), convert(lower, b), upper << 16 | lower;
}
void cvt_rn_f16x2_f32(int& d, float a, float b) { d = packed(cvt_rn_f16_f32, a, b); }
void cvt_rn_bf16x2_f32(int& d, float a, float b) { d = packed(cvt_rn_bf16_f32, a, b); }

void prmt_b32(int& d, int a, int b, int c) {
  const int both[] = {a, b};
  d = 0;
  for (int i = 0; i < 4; ++i) {
    const int selector = c >> (4 * i) & 15, byte = element(both, selector & 7, true);
    d |= unsigned((selector & 8 ? byte >> 7 : byte) & 255) << (8 * i);
  }
}

void dp4a(bool a_signed, bool b_signed, int& d, int a, int b, int c) {
  unsigned total = c;
  for (int i = 0; i < 4; ++i) total += element(&a, i, a_signed) * element(&b, i, b_signed);
  d = total;
}

// The bytes land as late as they may: when the copy is awaited.
void cp_async_ca_shared_global(unsigned to, uint64_t from, int size) {
  if (size != 4 && size != 8 && size != 16) fail("cp.async copies 4, 8 or 16 bytes");
  check(reinterpret_cast<char*>(from), size, false), check(shared_pointer(to), size, true);
  set_in_flight(to, size, true);
  current->copies.push_back({to, reinterpret_cast<char*>(from), size, current->groups});
}

void cp_async_cg_shared_global(unsigned to, uint64_t from, int size) {
  if (size != 16) fail("cp.async.cg copies 16 bytes");
  cp_async_ca_shared_global(to, from, size);
}

void cp_async_commit_group() { ++current->groups; }

void cp_async_wait_group(int pending) {
  auto copy = current->copies.begin();
  for (; copy != current->copies.end() && copy->group < current->groups - pending; ++copy) {
    memcpy(shared_pointer(copy->to), copy->from, copy->size);
    set_in_flight(copy->to, copy->size, false);
  }
  current->copies.erase(current->copies.begin(), copy);
}

void ldmatrix_sync_aligned_m8n8_x4_shared_b16(int& d0, int& d1, int& d2, int& d3, unsigned row) {
  Matrices own = {shared_pointer(row)};
  check(own.row, 16, false);
  with_warp(distribute, &own);
  d0 = own.words[0], d1 = own.words[1], d2 = own.words[2], d3 = own.words[3];
}

void mma_sync_aligned_m16n8k32_row_col_s32_s32(bool a_signed, bool b_signed, int& d0, int& d1, int& d2, int& d3,
                                               int a0, int a1, int a2, int a3, int b0, int b1,
                                               int c0, int c1, int c2, int c3) {
  Fragments own = {a_signed, b_signed, {a0, a1, a2, a3}, {b0, b1}, {c0, c1, c2, c3}};
  with_warp(multiply, &own);
  d0 = own.c[0], d1 = own.c[1], d2 = own.c[2], d3 = own.c[3];
}

#define MULTIPLY_HALVES(is_bfloat)                                                 \
  HalfFragments own = {is_bfloat, {a0, a1, a2, a3}, {b0, b1}, {c0, c1, c2, c3}}; \
  with_warp(multiply_halves, &own);                                                \
  d0 = own.c[0], d1 = own.c[1], d2 = own.c[2], d3 = own.c[3]
HALF_MMA(f16) { MULTIPLY_HALVES(false); }
HALF_MMA(bf16) { MULTIPLY_HALVES(true); }
}  // namespace ptx
