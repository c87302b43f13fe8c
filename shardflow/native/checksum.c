#include "checksum.h"

#if defined(__x86_64__)
#include <immintrin.h>
#include <string.h>

#define AVX2 __attribute__((target("avx2")))
#define LOAD(at) _mm256_loadu_si256((const __m256i *)(at))

/* The constants are those of the XXH3 specification. */
static const uint8_t SECRET[] =
    "\xb8\xfe\x6c\x39\x23\xa4\x4b\xbe\x7c\x01\x81\x2c\xf7\x21\xad\x1c\xde\xd4\x6d\xe9\x83\x90\x97\xdb"
    "\x72\x40\xa4\xa4\xb7\xb3\x67\x1f\xcb\x79\xe6\x4e\xcc\xc0\xe5\x78\x82\x5a\xd0\x7d\xcc\xff\x72\x21"
    "\xb8\x08\x46\x74\xf7\x43\x24\x8e\xe0\x35\x90\xe6\x81\x3a\x26\x4c\x3c\x28\x52\xbb\x91\xc3\x00\xcb"
    "\x88\xd0\x65\x8b\x1b\x53\x2e\xa3\x71\x64\x48\x97\xa2\x0d\xf9\x4e\x38\x19\xef\x46\xa9\xde\xac\xd8"
    "\xa8\xfa\x76\x3f\xe3\x9c\x34\x3f\xf9\xdc\xbb\xc7\xc7\x0b\x4f\x1d\x8a\x51\xe0\x4b\xcd\xb4\x59\x31"
    "\xc8\x9f\x7e\xc9\xd9\x78\x73\x64\xea\xc5\xac\x83\x34\xd3\xeb\xc3\xc5\x81\xa0\xff\xfa\x13\x63\xeb"
    "\x17\x0d\xdd\x51\xb7\xf0\xda\x49\xd3\x16\x55\x26\x29\xd4\x68\x9e\x2b\x16\xbe\x58\x7d\x47\xa1\xfc"
    "\x8f\xf8\xb8\xd1\x7a\xd0\x31\xce\x45\xcb\x3a\x8f\x95\x16\x04\x28\xaf\xd7\xfb\xca\xbb\x4b\x40\x7e";
static const uint64_t START[8] = {0xC2B2AE3D,         0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9,
                                  0x85EBCA77C2B2AE63, 0x85EBCA77,         0x27D4EB2F165667C5, 0x9E3779B1};

AVX2 static inline __m256i absorb(__m256i sums, const uint8_t *data, const uint8_t *secret) {
    __m256i words = LOAD(data), keyed = _mm256_xor_si256(words, LOAD(secret));
    __m256i product = _mm256_mul_epu32(keyed, _mm256_srli_epi64(keyed, 32));
    return _mm256_add_epi64(sums, _mm256_add_epi64(product, _mm256_shuffle_epi32(words, 0x4E)));
}

AVX2 static inline __m256i scramble(__m256i sums, const uint8_t *secret) {
    __m256i prime = _mm256_set1_epi64x((long long)START[7]);
    __m256i mixed = _mm256_xor_si256(_mm256_xor_si256(sums, _mm256_srli_epi64(sums, 47)), LOAD(secret));
    __m256i high = _mm256_mul_epu32(_mm256_srli_epi64(mixed, 32), prime);
    return _mm256_add_epi64(_mm256_mul_epu32(mixed, prime), _mm256_slli_epi64(high, 32));
}

AVX2 static uint64_t xxh3(const uint8_t *data, size_t length) {
    __m256i low = LOAD(START), high = LOAD(START + 4);
    for (size_t stripe = 0; stripe < (length - 1) / 64; stripe++) {
        low = absorb(low, data + 64 * stripe, SECRET + 8 * (stripe % 16));
        high = absorb(high, data + 64 * stripe + 32, SECRET + 8 * (stripe % 16) + 32);
        if (stripe % 16 == 15) low = scramble(low, SECRET + 128), high = scramble(high, SECRET + 160);
    }
    uint64_t sums[8], result = length * START[1];
    _mm256_storeu_si256((__m256i *)sums, _mm256_xor_si256(absorb(low, data + length - 64, SECRET + 121), LOAD(SECRET + 11)));
    _mm256_storeu_si256((__m256i *)(sums + 4),
                        _mm256_xor_si256(absorb(high, data + length - 32, SECRET + 153), LOAD(SECRET + 43)));
    for (int i = 0; i < 8; i += 2) {
        __uint128_t product = (__uint128_t)sums[i] * sums[i + 1];
        result += (uint64_t)product ^ (uint64_t)(product >> 64);
    }
    result = (result ^ result >> 37) * 0x165667919E3779F9;
    return result ^ result >> 32;
}

int checksum_holds(const uint8_t *data, size_t length, uint64_t expected) {
    return length > 240 && __builtin_cpu_supports("avx2") && xxh3(data, length) == expected;
}

#else
int checksum_holds(const uint8_t *data, size_t length, uint64_t expected) { return 0; }
#endif
