// Reads the codes and scales of a packed weight, which `aotc/quant/layout.py` describes.
#pragma once
#include <vector>

#include "products.h"

namespace aotc {

constexpr int RUN = 32;  // columns
constexpr int HALF_RUN = RUN / 2;

using Words = uint32_t __attribute__((vector_size(sizeof(Lanes))));
using Integers = int32_t __attribute__((vector_size(sizeof(Lanes))));

struct E4M3 {
    int8_t bits;
};
struct UInt8 {
    uint8_t bits;
};
struct E8M0 {
    uint8_t bits;
};

// With its sign in place and the rest 7 bits up, an e4m3 number is a float16 that is 256 times smaller.
inline float widen(E4M3 value) { return 256 * _cvtsh_ss((value.bits * 128) & 0xBF80); }
inline float widen(UInt8 value) { return value.bits; }
inline float widen(E8M0 value) { return widen(BFloat16{uint16_t(std::max(value.bits << 7, 1 << 6))}); }

inline Lanes as_floats(Words words) { return __builtin_convertvector((Integers)words, Lanes); }

#ifdef __AVX512F__
inline Words load_bytes(const void* at) { return (Words)_mm512_cvtepu8_epi32(_mm_loadu_si128((__m128i*)at)); }
inline Lanes load(const E4M3* at) {
    const __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128((__m128i*)at)), 7);
    return 256 * _mm512_cvtph_ps(halves & _mm256_set1_epi16(0xBF80));
}
inline Words load_runs(const uint8_t* at, int runs) {
    return (Words)_mm512_maskz_loadu_epi32((1 << 4 * runs) - 1, at);
}
inline Words look_up(__m128i table, Words bytes) {
    return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(table), (__m512i)bytes);
}
// The value of each run, in the four lanes that hold that run's words. Values are `Stride` apart.
template <int Stride>
inline Lanes of_runs(const float* at) {
    return _mm512_permutexvar_ps((__m512i)(Words{0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3} * Stride),
                                 _mm512_castps256_ps512(_mm256_loadu_ps(at)));
}
// The nibbles of one run, in order from column `k`, in the low bits of each lane.
inline Words nibbles_from(const uint8_t* run, int k) {
    const __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((__m128i*)run));
    return (Words)_mm512_cvtepu16_epi32(twice) >>
           (Words{0, 0, 0, 0, 0, 0, 0, 0, 4, 4, 4, 4, 4, 4, 4, 4} + k / 2);
}
#else
inline Words load_bytes(const void* at) { return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((__m128i*)at)); }
inline Lanes load(const E4M3* at) {
    const __m128i halves = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64((__m128i*)at)), 7);
    return 256 * _mm256_cvtph_ps(halves & _mm_set1_epi16(0xBF80));
}
inline Words load_runs(const uint8_t* at, int runs) {
    return (Words)(runs == 2 ? _mm256_loadu_si256((__m256i*)at)
                             : _mm256_zextsi128_si256(_mm_loadu_si128((__m128i*)at)));
}
inline Words look_up(__m128i table, Words bytes) {
    return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), (__m256i)bytes);
}
template <int Stride>
inline Lanes of_runs(const float* at) {
    return _mm256_blend_ps(splat(at[0]), splat(at[Stride]), 0xF0);
}
inline Words nibbles_from(const uint8_t* run, int k) {
    return (Words)_mm256_cvtepu16_epi32(_mm_loadu_si128((__m128i*)run)) >> k / 2;
}
#endif

inline Lanes load(const UInt8* at) { return as_floats(load_bytes(at)); }
inline Lanes load(const E8M0* at) {
    const Words bits = load_bytes(at) << 23;
    return (Lanes)(bits == 0 ? bits + (1 << 22) : bits);
}

// A kind of element says how to read `RUNS` runs at once, as `VECTORS` registers, in whatever order is
// cheapest. Lane `lane` of register `v` holds the element of `column(v, lane)`, less `ZERO`, once it is
// multiplied by `worth(v)`. The input is arranged and scaled to suit. `in_order` reads a register of
// neighbouring columns.
struct Nibbles {
    static constexpr int BITS = 4, RUNS = LANES / 4, VECTORS = 8;
    using Zero = UInt8;
    static constexpr int column(int v, int lane) { return lane / 4 * RUN + v % 4 * 8 + lane % 4 * 2 + v / 4; }
    static constexpr int half_of(int v) { return v % 4 / 2; }
    template <int Stride>
    static Lanes factors(const float* at) {
        return of_runs<Stride>(at);
    }
};

// A nibble is left where it is in its word, so it takes one mask and no shift.
struct Int4 : Nibbles {
    static constexpr float ZERO = 8;
    Words words;
    void read(const uint8_t* at, int runs) { words = load_runs(at, runs); }
    Lanes vector(int v) const { return as_floats(v == 7 ? words >> 28 : words & (15u << 4 * v)); }
    static constexpr float worth(int v) { return v == 7 ? 1 : 1.f / (1 << 4 * v); }
    static Lanes in_order(const uint8_t* run, int k) { return as_floats(nibbles_from(run, k) & 15); }
};

// A table turns each number into a byte that is twice it plus 12.
struct E2M1 : Nibbles {
    static constexpr float ZERO = 6;
    Words bytes[2];
    void read(const uint8_t* at, int runs) {
        const Words words = load_runs(at, runs);
        bytes[0] = as_bytes(words & 0x0F0F0F0F), bytes[1] = as_bytes(words >> 4 & 0x0F0F0F0F);
    }
    Lanes vector(int v) const {
        return as_floats(v >= 6 ? bytes[v % 2] >> 24 : bytes[v % 2] & (255u << v / 2 * 8));
    }
    static constexpr float worth(int v) { return v >= 6 ? 0.5f : 0.5f / (1 << v / 2 * 8); }
    static Lanes in_order(const uint8_t* run, int k) {
        return as_floats(as_bytes((nibbles_from(run, k) & 15) | 0x80808000)) * 0.5f;
    }
    static Words as_bytes(Words codes) {
        return look_up(_mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0), codes);
    }
};

template <class Stored>
struct Bytes {
    static constexpr int BITS = 8, RUNS = 1, VECTORS = RUN / LANES;
    static constexpr float ZERO = 0;
    using Zero = int8_t;
    const Stored* codes;
    void read(const uint8_t* at, int) { codes = (const Stored*)at; }
    Lanes vector(int v) const { return load(codes + v * LANES); }
    static constexpr float worth(int) { return 1; }
    static constexpr int column(int v, int lane) { return v * LANES + lane; }
    static constexpr int half_of(int v) { return v * LANES / HALF_RUN; }
    template <int Stride>
    static Lanes factors(const float* at) {
        return splat(*at);
    }
    static Lanes in_order(const uint8_t* run, int k) { return load((const Stored*)run + k); }
};

// These follow the orders of `Element` and `Scale` in `aotc/quant/layout.py`.
enum class Element { INT4, INT8, E4M3, E2M1 };
enum class Scale { FLOAT32, FLOAT16, BFLOAT16, E4M3, E8M0 };

constexpr int64_t bytes_of(Scale scale) {
    return scale == Scale::FLOAT32 ? 4 : scale <= Scale::BFLOAT16 ? 2 : 1;
}

// One matrix, or those of all the experts as one tall one. `zeros` may be null.
struct Packed {
    const uint8_t *values, *zeros;
    const void* scales;
    Scale scale;
    int64_t width, groups;
};

// The scales and zeros of up to `most_rows` rows as floats. Each is repeated for every `unit` columns of its
// group.
class Factors {
   public:
    Factors(const Packed& weight, int64_t unit, int64_t most_rows)
        : weight(weight),
          repeats((weight.width / weight.groups + unit - 1) / unit),
          pitch(weight.groups * repeats),
          scales(most_rows * pitch + RUN),
          zeros(weight.zeros ? scales.size() : 0) {}

    template <class Zero>
    void read(int64_t row, int64_t rows) {
        const int64_t first = row * weight.groups, count = rows * weight.groups;
        if (weight.zeros) spread((const Zero*)weight.zeros + first, count, zeros.data());
        switch (weight.scale) {
            case Scale::FLOAT32:
                return spread((const float*)weight.scales + first, count, scales.data());
            case Scale::FLOAT16:
                return spread((const Float16*)weight.scales + first, count, scales.data());
            case Scale::BFLOAT16:
                return spread((const BFloat16*)weight.scales + first, count, scales.data());
            case Scale::E4M3:
                return spread((const E4M3*)weight.scales + first, count, scales.data());
            case Scale::E8M0:
                return spread((const E8M0*)weight.scales + first, count, scales.data());
        }
    }

    const Packed weight;
    const int64_t repeats, pitch;
    std::vector<float> scales, zeros;

   private:
    template <class Stored>
    void spread(const Stored* from, int64_t count, float* to) const {
        const int64_t times = repeats;
        if (times == 1) return widen_run(from, count, to);
        // Each store runs over into the next group's place, which is written after it.
        for (int64_t group = 0; group < count; group++, to += times) {
            const Lanes value = splat(widen(from[group]));
            for (int64_t at = 0; at < times; at += LANES) store(to + at, value);
        }
    }
};

}  // namespace aotc
