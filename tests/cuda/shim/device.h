// What CUDA source may name, for a host compiler. It includes nothing, so that kernels compile quickly.
#pragma once

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define CUDART_INF_F __builtin_inff()
#define CUDART_NAN_F __builtin_nanf("")
#define CUDART_INF __builtin_inf()
#define CUDART_NAN __builtin_nan("")

typedef signed char int8_t;
typedef unsigned char uint8_t, uchar;
typedef short int16_t;
typedef unsigned short uint16_t, ushort;
typedef int int32_t;
typedef unsigned uint32_t, uint;
typedef long int64_t;
typedef unsigned long uint64_t;

namespace shim {
struct Dim {
  unsigned x, y, z;
};
// Read through functions, so that the reads are not taken for the kernel's own.
Dim thread_index(), block_index();
void* shared(int declaration, long size);  // A size of 0 is the launch's dynamic memory.
unsigned shared_address(const void* pointer);
void move(void* to, const void* from, int size);
void barrier();
int barrier_and(int condition);
uint64_t exchange(uint64_t bits, int lane);
int lane();

template <int N>
struct Words {
  int words[N];
  void operator=(const Words& other) { move(this, &other, 4 * N); }
};

template <class T>
T from_lane(T value, int lane) {
  union {
    uint64_t bits;
    T value;
  } both = {0};
  both.value = value;
  both.bits = exchange(both.bits, lane);
  return both.value;
}
}  // namespace shim

#define threadIdx shim::thread_index()
#define blockIdx shim::block_index()
#define __syncthreads shim::barrier
#define __syncthreads_and shim::barrier_and
#define __cvta_generic_to_shared shim::shared_address
#define __cvta_generic_to_global(pointer) ((uint64_t)(pointer))
#define __activemask() 0xffffffffu
#define __int_as_float(value) __builtin_bit_cast(float, (int)(value))
#define __float_as_int(value) __builtin_bit_cast(int, (float)(value))
typedef shim::Words<2> int2;
typedef shim::Words<4> int4;
template <class T>
struct Four {
  T x, y, z, w;
};
typedef Four<float> float4;
typedef Four<long> longlong4;
#define make_float4(...) (float4{__VA_ARGS__})
#define make_longlong4(...) (longlong4{__VA_ARGS__})

template <class T>
T __shfl_xor_sync(unsigned, T value, int bits) {
  return shim::from_lane(value, shim::lane() ^ bits);
}
template <class T>
T __shfl_sync(unsigned, T value, int lane, int width) {
  return shim::from_lane(value, shim::lane() / width * width + lane % width);
}
template <class T>
T __shfl_down_sync(unsigned, T value, int distance, int width) {
  return shim::from_lane(value, shim::lane() + (shim::lane() % width + distance < width ? distance : 0));
}
#define rsqrtf(x) (1 / __builtin_sqrtf(x))
// As on a card, a NaN loses to a number.
template <class A, class B>
auto min(A a, B b) { return a < b || b != b ? a : b; }
template <class A, class B>
auto max(A a, B b) { return a > b || b != b ? a : b; }

// One function for each opcode, whose arguments are the operands in the order of the instruction's text.
namespace ptx {
void add_rn_f32(float& d, float a, float b), sub_rn_f32(float& d, float a, float b);
void mul_rn_f32(float& d, float a, float b), div_rn_f32(float& d, float a, float b);
void fma_rn_f32(float& d, float a, float b, float c);
void sqrt_rn_f32(float& d, float a), ex2_approx_ftz_f32(float& d, float a);
void cvt_f32_f16(float& d, unsigned short a), cvt_rn_f16_f32(unsigned short& d, float a);
void cvt_rn_bf16_f32(unsigned short& d, float a);
void cvt_rn_f16x2_f32(int& d, float a, float b), cvt_rn_bf16x2_f32(int& d, float a, float b);
void prmt_b32(int& d, int a, int b, int c);
void dp4a(bool a_signed, bool b_signed, int& d, int a, int b, int c);
void cp_async_ca_shared_global(unsigned to, uint64_t from, int size);
void cp_async_cg_shared_global(unsigned to, uint64_t from, int size);
void cp_async_commit_group(), cp_async_wait_group(int pending);
void ldmatrix_sync_aligned_m8n8_x4_shared_b16(int& d0, int& d1, int& d2, int& d3, unsigned row);
void mma_sync_aligned_m16n8k32_row_col_s32_s32(bool a_signed, bool b_signed, int& d0, int& d1, int& d2, int& d3,
                                               int a0, int a1, int a2, int a3, int b0, int b1,
                                               int c0, int c1, int c2, int c3);
#define HALF_MMA(type)                                                                                      \
  void mma_sync_aligned_m16n8k16_row_col_f32_##type##_##type##_f32(float& d0, float& d1, float& d2, float& d3, \
      int a0, int a1, int a2, int a3, int b0, int b1, float c0, float c1, float c2, float c3)
HALF_MMA(f16);
HALF_MMA(bf16);
}  // namespace ptx
