#include "resize.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define BITS 14
#define HALF (1 << (BITS - 1))

/* Never quite 0 for a triangle, so that the weights of a pixel at the very edge have a sum. */
static double weight(Filter filter, double distance) {
    if (filter != BICUBIC) return fmax(1 - distance, 1e-9);
    if (distance < 1) return (1.5 * distance - 2.5) * distance * distance + 1;
    return distance < 2 ? (((distance - 5) * distance + 8) * distance - 4) * -0.5 : 0;
}

int axis_init(Axis *axis, double from, double to, int extent, int size, int flip, Filter filter) {
    double step = (to - from) / size, scale = step > 1 ? step : 1;
    double support = filter == NEAREST ? 0.5 : filter == BICUBIC ? 2 * scale : scale;
    axis->size = size;
    axis->taps = ((int)ceil(2 * support) + 3) & ~3;
    axis->first = calloc(size, sizeof(int32_t));
    axis->count = calloc(size, sizeof(int32_t));
    axis->weights = calloc((size_t)size * axis->taps, sizeof(int16_t));
    if (!axis->first || !axis->count || !axis->weights) return 0;

    double stepped = from + 0.5 * step; /* Pillow finds the nearest by adding up, which decides the ties */
    for (int i = 0; i < size; i++, stepped += step) {
        double center = from + (i + 0.5) * step, total = 0, sum = 0;
        int low = (int)fmin(fmax(floor(filter == NEAREST ? stepped : center - support + 0.5), 0), extent - 1);
        int high = (int)fmax(fmin(fmin(floor(center + support + 0.5), extent), low + axis->taps), low + 1);
        if (filter == NEAREST) high = low + 1;
        int slot = flip ? size - 1 - i : i, given = 0;
        int16_t *weights = axis->weights + (size_t)slot * axis->taps;
        for (int k = low; k < high; k++) total += weight(filter, fabs(k + 0.5 - center) / scale);
        for (int k = low; k < high; k++) {
            /* Rounding the running sum makes the weights add up to exactly one. */
            sum += weight(filter, fabs(k + 0.5 - center) / scale);
            int due = (int)floor(sum / total * (1 << BITS) + 0.5);
            weights[k - low] = (int16_t)(due - given);
            given = due;
        }
        if (i == 0) axis->low = low;
        axis->high = high;
        axis->first[slot] = low - axis->low;
        axis->count[slot] = high - low;
    }
    return 1;
}

void axis_free(Axis *axis) {
    free(axis->first);
    free(axis->count);
    free(axis->weights);
}

/* Mix `count` rows into one. */
typedef void Down(const uint8_t *rows, size_t stride, const int16_t *weights, int count, uint8_t *line, int bytes);
/* Resample one row into three planes, from output pixel `i` on. */
typedef void Across(const uint8_t *line, const Axis *x, int i, uint8_t *out, size_t plane);

/* A bicubic filter overshoots. */
static inline uint8_t clipped(int32_t sum) { return sum < 0 ? 0 : sum >> BITS > 255 ? 255 : (uint8_t)(sum >> BITS); }

static void down_plain(const uint8_t *rows, size_t stride, const int16_t *weights, int count, uint8_t *line,
                       int bytes) {
    for (int i = 0; i < bytes; i++) {
        int32_t sum = HALF;
        for (int k = 0; k < count; k++) sum += rows[k * stride + i] * weights[k];
        line[i] = clipped(sum);
    }
}

static void across_plain(const uint8_t *line, const Axis *x, int i, uint8_t *out, size_t plane) {
    for (; i < x->size; i++) {
        const uint8_t *pixel = line + 3 * x->first[i];
        const int16_t *weights = x->weights + (size_t)i * x->taps;
        for (int c = 0; c < 3; c++) {
            int32_t sum = HALF;
            for (int k = 0; k < x->count[i]; k++) sum += pixel[3 * k + c] * weights[k];
            out[c * plane + i] = clipped(sum);
        }
    }
}

#if defined(__x86_64__)
#include <immintrin.h>
#define KERNEL "avx2"
#define HAVE_SIMD __builtin_cpu_supports("avx2")
#define AVX2 __attribute__((target("avx2")))

AVX2 static void down_simd(const uint8_t *rows, size_t stride, const int16_t *weights, int count, uint8_t *line,
                           int bytes) {
    const __m256i zero = _mm256_setzero_si256();
    for (int i = 0; i < bytes; i += 32) {
        __m256i s0 = _mm256_set1_epi32(HALF), s1 = s0, s2 = s0, s3 = s0;
        for (int k = 0; k < count; k += 2) {
            int32_t pair;
            memcpy(&pair, weights + k, 4);
            __m256i w = _mm256_set1_epi32(pair);
            __m256i a = _mm256_loadu_si256((const __m256i *)(rows + k * stride + i));
            __m256i b = k + 1 < count ? _mm256_loadu_si256((const __m256i *)(rows + (k + 1) * stride + i)) : zero;
            __m256i low = _mm256_unpacklo_epi8(a, b), high = _mm256_unpackhi_epi8(a, b);
            s0 = _mm256_add_epi32(s0, _mm256_madd_epi16(_mm256_unpacklo_epi8(low, zero), w));
            s1 = _mm256_add_epi32(s1, _mm256_madd_epi16(_mm256_unpackhi_epi8(low, zero), w));
            s2 = _mm256_add_epi32(s2, _mm256_madd_epi16(_mm256_unpacklo_epi8(high, zero), w));
            s3 = _mm256_add_epi32(s3, _mm256_madd_epi16(_mm256_unpackhi_epi8(high, zero), w));
        }
        s0 = _mm256_packs_epi32(_mm256_srai_epi32(s0, BITS), _mm256_srai_epi32(s1, BITS));
        s2 = _mm256_packs_epi32(_mm256_srai_epi32(s2, BITS), _mm256_srai_epi32(s3, BITS));
        _mm256_storeu_si256((__m256i *)(line + i), _mm256_packus_epi16(s0, s2));
    }
}

/* Output pixels i and i + 4, one in each half of the register, as 32-bit R, G, B, 0. */
AVX2 static inline __m256i two_pixels(const uint8_t *line, const Axis *x, int i) {
    const __m256i near = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1));
    const __m256i far = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1));
    const uint8_t *a = line + 3 * x->first[i], *b = line + 3 * x->first[i + 4];
    const int16_t *wa = x->weights + (size_t)i * x->taps, *wb = wa + 4 * x->taps;
    __m256i sum = _mm256_set1_epi32(HALF);
    for (int k = 0; k < x->taps; k += 4) {
        __m256i p = _mm256_set_m128i(_mm_loadu_si128((const __m128i *)(b + 3 * k)),
                                     _mm_loadu_si128((const __m128i *)(a + 3 * k)));
        __m256i w = _mm256_set_m128i(_mm_loadl_epi64((const __m128i *)(wb + k)),
                                     _mm_loadl_epi64((const __m128i *)(wa + k)));
        sum = _mm256_add_epi32(sum, _mm256_madd_epi16(_mm256_shuffle_epi8(p, near), _mm256_shuffle_epi32(w, 0x00)));
        sum = _mm256_add_epi32(sum, _mm256_madd_epi16(_mm256_shuffle_epi8(p, far), _mm256_shuffle_epi32(w, 0x55)));
    }
    return _mm256_srai_epi32(sum, BITS);
}

AVX2 static void across_simd(const uint8_t *line, const Axis *axis, int i, uint8_t *out, size_t plane) {
    const Axis x = *axis; /* a copy, which the stores below cannot alias */
    const __m256i by_colour = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    for (; i + 8 <= x.size; i += 8) {
        __m256i a = _mm256_packs_epi32(two_pixels(line, &x, i), two_pixels(line, &x, i + 1));
        __m256i b = _mm256_packs_epi32(two_pixels(line, &x, i + 2), two_pixels(line, &x, i + 3));
        __m256i all = _mm256_shuffle_epi8(_mm256_packus_epi16(a, b), by_colour);
        all = _mm256_permutevar8x32_epi32(all, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        uint8_t planes[32];
        _mm256_storeu_si256((__m256i *)planes, all);
        for (int c = 0; c < 3; c++) memcpy(out + c * plane + i, planes + 8 * c, 8);
    }
    across_plain(line, axis, i, out, plane);
}

#elif defined(__aarch64__)
#include <arm_neon.h>
#define KERNEL "neon"
#define HAVE_SIMD 1

static inline int16x8_t eight_values(const uint8_t *bytes) { return vreinterpretq_s16_u16(vmovl_u8(vld1_u8(bytes))); }

static void down_simd(const uint8_t *rows, size_t stride, const int16_t *weights, int count, uint8_t *line,
                      int bytes) {
    for (int i = 0; i < bytes; i += 8) {
        int32x4_t low = vdupq_n_s32(HALF), high = low;
        for (int k = 0; k < count; k++) {
            int16x8_t row = eight_values(rows + k * stride + i);
            low = vmlal_n_s16(low, vget_low_s16(row), weights[k]);
            high = vmlal_high_n_s16(high, row, weights[k]);
        }
        vst1_u8(line + i, vqmovn_u16(vcombine_u16(vqshrun_n_s32(low, BITS), vqshrun_n_s32(high, BITS))));
    }
}

static void across_simd(const uint8_t *line, const Axis *axis, int i, uint8_t *out, size_t plane) {
    const Axis x = *axis; /* a copy, which the stores below cannot alias */
    for (; i < x.size; i++) {
        const uint8_t *pixel = line + 3 * x.first[i];
        const int16_t *weights = x.weights + (size_t)i * x.taps;
        int32x4_t sum = vdupq_n_s32(HALF);
        for (int k = 0; k < x.count[i]; k++)
            sum = vmlal_n_s16(sum, vget_low_s16(eight_values(pixel + 3 * k)), weights[k]);
        uint16x4_t colours = vmin_u16(vqshrun_n_s32(sum, BITS), vdup_n_u16(255));
        out[i] = (uint8_t)vget_lane_u16(colours, 0);
        out[plane + i] = (uint8_t)vget_lane_u16(colours, 1);
        out[2 * plane + i] = (uint8_t)vget_lane_u16(colours, 2);
    }
}

#else
#define KERNEL "plain"
#define HAVE_SIMD 0
#define down_simd down_plain
#define across_simd across_plain
#endif

const char *resize_kernel(void) { return HAVE_SIMD ? KERNEL : "plain"; }

int resize(const uint8_t *source, size_t stride, const Axis *x, const Axis *y, uint8_t *out, int simd) {
    Down *down = simd && HAVE_SIMD ? down_simd : down_plain;
    Across *across = simd && HAVE_SIMD ? across_simd : across_plain;
    int bytes = 3 * (x->high - x->low);
    uint8_t *line = calloc((size_t)bytes + 3 * x->taps + RESIZE_SLACK, 1);
    if (!line) return 0;
    for (int row = 0; row < y->size; row++) {
        down(source + y->first[row] * stride, stride, y->weights + (size_t)row * y->taps, y->count[row], line, bytes);
        across(line, x, 0, out + (size_t)row * x->size, (size_t)x->size * y->size);
    }
    free(line);
    return 1;
}
