/* The SIMD vector type and its primitive operations, for each instruction set. vec.pxd documents them.
   All loops are written in Cython. */
#ifndef MINIDL_VEC_H
#define MINIDL_VEC_H
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef MINIDL_FLOAT64
typedef double real;
typedef int64_t integer;
#else
typedef float real;
typedef int32_t integer;
#endif

#if defined(MINIDL_AVX512)
#include <immintrin.h>
#define LANES 16
#define FOR_EACH_LANE(f) \
    f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif defined(MINIDL_AVX2)
#include <immintrin.h>
#define LANES 8
#define FOR_EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#elif defined(MINIDL_FLOAT64)
#define LANES 2
#define FOR_EACH_LANE(f) f(0), f(1)
#else
#define LANES 4
#define FOR_EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif

#if defined(__aarch64__) && !defined(MINIDL_FLOAT64)
#include <arm_neon.h>
#define MINIDL_NEON
#endif

#if defined(MINIDL_AVX512) || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

typedef real vec __attribute__((vector_size(LANES * sizeof(real)), aligned(sizeof(real)), may_alias));
typedef integer ivec __attribute__((vector_size(LANES * sizeof(real)), aligned(sizeof(real)), may_alias));

#define INLINE static inline __attribute__((always_inline, unused))
#define LANE_INDEX(i) i
#define ZIP_LOW(i) (i / 2 + i % 2 * LANES)
#define ZIP_HIGH(i) (ZIP_LOW(i) + LANES / 2)

INLINE vec load(const real *p) { return *(const vec *)p; }
INLINE void store(real *p, vec v) { *(vec *)p = v; }
INLINE ivec load_int(const integer *p) { return *(const ivec *)p; }
INLINE void store_int(integer *p, ivec v) { *(ivec *)p = v; }
INLINE vec splat(real x) { return x - (vec){0}; }
INLINE ivec splat_int(integer x) { return x + (ivec){0}; }
INLINE ivec get_lane_indices(void) { return (ivec){FOR_EACH_LANE(LANE_INDEX)}; }
INLINE real get_lane(vec v, int i) { return v[i]; }
INLINE ivec to_bits(vec v) { return (ivec)v; }
INLINE vec from_bits(ivec v) { return (vec)v; }
INLINE ivec to_int(vec v) { return __builtin_convertvector(v, ivec); }
INLINE vec to_real(ivec v) { return __builtin_convertvector(v, vec); }
INLINE void prefetch(const void *p) { __builtin_prefetch(p, 0, 2); }
INLINE void prefetch_l1(const void *p) { __builtin_prefetch(p, 0, 3); }
INLINE const real *pin_in_register(const real *p) { __asm__("" : "+r"(p)); return p; }
INLINE unsigned count_trailing_zeros(uint64_t bits) { return __builtin_ctzll(bits); }

#ifdef __clang__
INLINE vec zip_low(vec a, vec b) { return __builtin_shufflevector(a, b, FOR_EACH_LANE(ZIP_LOW)); }
INLINE vec zip_high(vec a, vec b) { return __builtin_shufflevector(a, b, FOR_EACH_LANE(ZIP_HIGH)); }
#if defined(MINIDL_AVX512)
INLINE vec permute(vec v, ivec index) { return _mm512_permutexvar_ps((__m512i)index, v); }
#elif defined(MINIDL_AVX2)
INLINE vec permute(vec v, ivec index) { return _mm256_permutevar8x32_ps(v, (__m256i)index); }
#elif defined(MINIDL_NEON)
INLINE vec permute(vec v, ivec index) {
    return (vec)vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)((index & 3) * 0x04040404 + 0x03020100));
}
#else
#define PERMUTE_LANE(i) v[index[i] & (LANES - 1)]
INLINE vec permute(vec v, ivec index) { return (vec){FOR_EACH_LANE(PERMUTE_LANE)}; }
#endif
#else
INLINE vec zip_low(vec a, vec b) { return __builtin_shuffle(a, b, (ivec){FOR_EACH_LANE(ZIP_LOW)}); }
INLINE vec zip_high(vec a, vec b) { return __builtin_shuffle(a, b, (ivec){FOR_EACH_LANE(ZIP_HIGH)}); }
INLINE vec permute(vec v, ivec index) { return __builtin_shuffle(v, index); }
#endif

#if defined(MINIDL_AVX2)
#define HAS_OUTER_PRODUCT 1
/* Each multiply-add is volatile and names its sum's register. Otherwise GCC reorders, copies and spills the sums.
   The lowest registers stay free, since GCC gives those to temporaries. */
#define MULTIPLY_ADD(i, name) \
    if (i < rows * vectors) { \
        if (i % vectors == 0) a_value = splat(a[i / vectors][offset]); \
        vec b_value = b[i % vectors]; \
        register vec sum __asm__(name) = sums[i]; \
        __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a_value), "x"(b_value)); \
        sums[i] = sum; \
    }
INLINE void add_outer_product(vec *sums, const real **a, ptrdiff_t offset, const vec *b, int rows, int vectors) {
    vec a_value = {0};
    MULTIPLY_ADD(0, "ymm4") MULTIPLY_ADD(1, "ymm5") MULTIPLY_ADD(2, "ymm6") MULTIPLY_ADD(3, "ymm7")
    MULTIPLY_ADD(4, "ymm8") MULTIPLY_ADD(5, "ymm9") MULTIPLY_ADD(6, "ymm10") MULTIPLY_ADD(7, "ymm11")
    MULTIPLY_ADD(8, "ymm12") MULTIPLY_ADD(9, "ymm13") MULTIPLY_ADD(10, "ymm14") MULTIPLY_ADD(11, "ymm15")
}
#else
#define HAS_OUTER_PRODUCT 0
#define add_outer_product(...)
#endif

#if defined(MINIDL_AVX512)
INLINE void store_nontemporal(real *p, vec v) { _mm512_stream_ps(p, v); }
INLINE void store_fence(void) { _mm_sfence(); }
#elif defined(MINIDL_AVX2)
INLINE void store_nontemporal(real *p, vec v) { _mm256_stream_ps(p, v); }
INLINE void store_fence(void) { _mm_sfence(); }
#else
INLINE void store_nontemporal(real *p, vec v) { store(p, v); }
INLINE void store_fence(void) {}
#endif

#if defined(MINIDL_AVX512)
typedef __mmask16 mask;
INLINE mask less(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }
INLINE mask less_equal(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ); }
INLINE mask equal(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ); }
INLINE vec blend(mask m, vec a, vec b) { return _mm512_mask_blend_ps(m, b, a); }
INLINE vec vmax(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec vmin(vec a, vec b) { return _mm512_min_ps(a, b); }
INLINE vec vsqrt(vec v) { return _mm512_sqrt_ps(v); }
INLINE unsigned mask_to_bits(mask m) { return m; }
INLINE int count_true(mask m) { return __builtin_popcount(m); }
INLINE vec gather(const real *p, ivec index) { return _mm512_i32gather_ps((__m512i)index, p, 4); }
INLINE vec load_masked(const real *p, int n) { return _mm512_maskz_loadu_ps((1u << n) - 1, p); }
INLINE void store_masked(real *p, vec v, int n) { _mm512_mask_storeu_ps(p, (1u << n) - 1, v); }
#else
typedef ivec mask;
INLINE mask less(vec a, vec b) { return (mask)(a < b); }
INLINE mask less_equal(vec a, vec b) { return (mask)(a <= b); }
INLINE mask equal(vec a, vec b) { return (mask)(a == b); }
#define GATHER_LANE(i) p[index[i]]
INLINE vec gather(const real *p, ivec index) { return (vec){FOR_EACH_LANE(GATHER_LANE)}; }
#if defined(MINIDL_AVX2)
INLINE vec blend(mask m, vec a, vec b) { return _mm256_blendv_ps(b, a, (vec)m); }
INLINE vec vmax(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec vmin(vec a, vec b) { return _mm256_min_ps(a, b); }
INLINE vec vsqrt(vec v) { return _mm256_sqrt_ps(v); }
INLINE unsigned mask_to_bits(mask m) { return _mm256_movemask_ps((vec)m); }
INLINE int count_true(mask m) { return __builtin_popcount(mask_to_bits(m)); }
INLINE vec load_masked(const real *p, int n) { return _mm256_maskload_ps(p, (__m256i)(get_lane_indices() < n)); }
/* Uses plain stores of 4, 2 and 1 lanes, because a masked store takes about 40 micro-ops on AMD. */
INLINE void store_masked(real *p, vec v, int n) {
    __m128 half = _mm256_castps256_ps128(v);
    if (n & 12) _mm_storeu_ps(p, half), half = _mm256_extractf128_ps(v, 1), p += 4;
    if (n & 8) _mm_storeu_ps(p, half);
    if (n & 2) _mm_storel_pi((__m64 *)p, half), half = _mm_movehl_ps(half, half), p += 2;
    if (n & 1) _mm_store_ss(p, half);
}
#elif defined(MINIDL_NEON)
INLINE vec blend(mask m, vec a, vec b) { return vbslq_f32((uint32x4_t)m, a, b); }
/* NEON's own maximum and minimum do not return b for a NaN. */
INLINE vec vmax(vec a, vec b) { return blend(less(b, a), a, b); }
INLINE vec vmin(vec a, vec b) { return blend(less(a, b), a, b); }
INLINE vec vsqrt(vec v) { return vsqrtq_f32(v); }
INLINE unsigned mask_to_bits(mask m) { return vaddvq_s32(m & (ivec){1, 2, 4, 8}); }
INLINE int count_true(mask m) { return -vaddvq_s32(m); }
INLINE vec load_masked(const real *p, int n) {
    if (n & 4) return load(p);
    float32x2_t zero = vdup_n_f32(0), last = n & 1 ? vld1_lane_f32(p + (n & 2), zero, 0) : zero;
    return n & 2 ? vcombine_f32(vld1_f32(p), last) : vcombine_f32(last, zero);
}
INLINE void store_masked(real *p, vec v, int n) {
    float32x2_t half = vget_low_f32(v);
    if (n & 4) store(p, v);
    if (n & 2) vst1_f32(p, half), half = vget_high_f32(v), p += 2;
    if (n & 1) vst1_lane_f32(p, half, 0);
}
#else
#define SQRT_LANE(i) (real)sqrt(v[i])
#define LOAD_LANE(i) (i < n ? p[i] : 0)
#define STORE_LANE(i) (void)(i < n ? p[i] = v[i] : 0)
INLINE vec blend(mask m, vec a, vec b) { return (vec)((m & (ivec)a) | (~m & (ivec)b)); }
INLINE vec vmax(vec a, vec b) { return blend(less(b, a), a, b); }
INLINE vec vmin(vec a, vec b) { return blend(less(a, b), a, b); }
INLINE vec vsqrt(vec v) { return (vec){FOR_EACH_LANE(SQRT_LANE)}; }
INLINE unsigned mask_to_bits(mask m) {
    return (m[0] & 1) | (m[1] & 2) | (LANES > 2 ? (m[LANES - 2] & 4) | (m[LANES - 1] & 8) : 0);
}
INLINE int count_true(mask m) { return -(m[0] + m[1] + (LANES > 2 ? m[LANES - 2] + m[LANES - 1] : 0)); }
INLINE vec load_masked(const real *p, int n) { return (vec){FOR_EACH_LANE(LOAD_LANE)}; }
INLINE void store_masked(real *p, vec v, int n) { FOR_EACH_LANE(STORE_LANE); }
#endif
#endif

typedef uint16_t uint16_vec __attribute__((vector_size(sizeof(vec))));
#if defined(MINIDL_AVX512)
INLINE ivec dot_int8(ivec a, ivec b) { return (ivec)_mm512_maddubs_epi16((__m512i)a, (__m512i)b); }
INLINE ivec dot_int16(ivec a, ivec b) { return (ivec)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
#elif defined(MINIDL_AVX2)
INLINE ivec dot_int8(ivec a, ivec b) { return (ivec)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
INLINE ivec dot_int16(ivec a, ivec b) { return (ivec)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
#else
typedef int16_t int16_vec __attribute__((vector_size(sizeof(vec))));
#define HIGH_INT8(v) (uint16_vec)((int16_vec)(v) >> 8)
INLINE ivec dot_int8(ivec a, ivec b) {
    return (ivec)(((uint16_vec)a & 255) * HIGH_INT8((uint16_vec)b << 8) + ((uint16_vec)a >> 8) * HIGH_INT8(b));
}
#ifdef __SSE2__
#include <emmintrin.h>
INLINE ivec dot_int16(ivec a, ivec b) { return (ivec)_mm_madd_epi16((__m128i)a, (__m128i)b); }
#elif defined(MINIDL_NEON)
INLINE ivec dot_int16(ivec a, ivec b) {
    int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}
#else
INLINE ivec dot_int16(ivec a, ivec b) { return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16); }
#endif
#endif
INLINE ivec add_int16(ivec a, ivec b) { return (ivec)((uint16_vec)a + (uint16_vec)b); }
#ifdef __SSE2__
INLINE ivec pin_int_in_register(ivec v) { __asm__ volatile("" : "+v"(v)); return v; }
#elif defined(MINIDL_NEON)
INLINE ivec pin_int_in_register(ivec v) { __asm__ volatile("" : "+w"(v)); return v; }
#else
INLINE ivec pin_int_in_register(ivec v) { return v; }
#endif

#endif
