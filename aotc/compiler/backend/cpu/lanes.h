// A register of floats, and loads that widen narrower numbers into one. Widening is exact.
#pragma once
#include <immintrin.h>

#include <cstdint>
#include <cstring>

namespace aotc {

struct BFloat16 {
    uint16_t bits;
};
struct Float16 {
    uint16_t bits;
};

inline float widen(float value) { return value; }
inline float widen(int8_t value) { return value; }
inline float widen(Float16 value) { return _cvtsh_ss(value.bits); }
inline float widen(BFloat16 value) {
    const uint32_t bits = uint32_t(value.bits) << 16;
    float wide;
    std::memcpy(&wide, &bits, sizeof wide);
    return wide;
}

inline float total(__m256 lanes) {
    __m128 half = _mm256_castps256_ps128(lanes) + _mm256_extractf128_ps(lanes, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
}

#ifdef __AVX512F__
using Lanes = __m512;
constexpr int REGISTERS = 32;
inline Lanes splat(float value) { return _mm512_set1_ps(value); }
inline Lanes load(const float* at) { return _mm512_loadu_ps(at); }
inline Lanes load(const Float16* at) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)at)); }
inline Lanes load(const BFloat16* at) {
    return (Lanes)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)at)), 16);
}
inline Lanes load(const int8_t* at) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)at)));
}
inline void store(float* at, Lanes lanes) { _mm512_storeu_ps(at, lanes); }
inline Lanes multiply_add(Lanes a, Lanes b, Lanes sum) { return _mm512_fmadd_ps(a, b, sum); }
inline __m256 fold(Lanes lanes) { return _mm512_castps512_ps256(lanes) + _mm512_extractf32x8_ps(lanes, 1); }
inline float total(Lanes lanes) { return total(fold(lanes)); }
#else
using Lanes = __m256;
constexpr int REGISTERS = 16;
inline Lanes splat(float value) { return _mm256_set1_ps(value); }
inline Lanes load(const float* at) { return _mm256_loadu_ps(at); }
inline Lanes load(const Float16* at) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)at)); }
inline Lanes load(const BFloat16* at) {
    return (Lanes)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)at)), 16);
}
inline Lanes load(const int8_t* at) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)at)));
}
inline void store(float* at, Lanes lanes) { _mm256_storeu_ps(at, lanes); }
inline Lanes multiply_add(Lanes a, Lanes b, Lanes sum) { return _mm256_fmadd_ps(a, b, sum); }
inline __m256 fold(Lanes lanes) { return lanes; }
#endif

constexpr int LANES = sizeof(Lanes) / sizeof(float);
using Integers = int32_t __attribute__((vector_size(sizeof(Lanes))));

// The total of each of four registers, in fewer steps than one by one.
inline __m128 totals(const Lanes* four) {
    const __m256 pairs = _mm256_hadd_ps(_mm256_hadd_ps(fold(four[0]), fold(four[1])),
                                        _mm256_hadd_ps(fold(four[2]), fold(four[3])));
    return _mm256_castps256_ps128(pairs) + _mm256_extractf128_ps(pairs, 1);
}

inline Lanes greater(Lanes a, Lanes b) { return a < b ? b : a; }

inline float greatest(Lanes lanes) {
    float top = lanes[0];
#pragma GCC unroll 16
    for (int lane = 1; lane < LANES; lane++) top = top < lanes[lane] ? lanes[lane] : top;
    return top;
}

// e to the power of `x` <= 0, to two units in the last place. It gives 0 below -87, and NaN for NaN.
inline Lanes exp_of_negative(Lanes x) {
    // x = n ln 2 + rest. Adding 1.5 * 2^23 rounds n and leaves it in the low bits.
    const Lanes shifted = multiply_add(x, splat(1.44269504f), splat(12582912.f)), n = shifted - 12582912.f;
    const Lanes rest = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
    Lanes series = splat(1.f / 5040);
    constexpr float TERMS[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
#pragma GCC unroll 7
    for (float term : TERMS) series = multiply_add(series, rest, splat(term));
    const Lanes power = (Lanes)(((Integers)shifted + 127) << 23);
    return x < -87.f ? Lanes{} : series * power;
}

// The hyperbolic tangent. Near 0, where 1 - e^-2x would lose its digits, it takes the series.
inline Lanes tanh_of(Lanes x) {
    const Lanes size = x < 0 ? -x : x, fall = exp_of_negative(-2 * size), far = (1 - fall) / (1 + fall);
    Lanes series = splat(62.f / 2835);
    constexpr float TERMS[] = {-17.f / 315, 2.f / 15, -1.f / 3, 1};
#pragma GCC unroll 4
    for (float term : TERMS) series = multiply_add(series, x * x, splat(term));
    return size < 0.3f ? series * x : x < 0 ? -far : far;
}

}  // namespace aotc
