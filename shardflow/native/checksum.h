/* XXH3-64 with seed 0, for inputs over 240 bytes on CPUs with AVX2. It lets many samples be checked without the GIL. */
#ifndef SHARDFLOW_CHECKSUM_H
#define SHARDFLOW_CHECKSUM_H

#include <stddef.h>
#include <stdint.h>

/* 1 if the checksum is known to be right. 0 if it is wrong, or if this code cannot tell. */
int checksum_holds(const uint8_t *data, size_t length, uint64_t expected);

#endif
