/* Recognizing the commonest kind of TAR member. Everything else, damage included, is left to Python. */
#ifndef SHARDFLOW_TAR_H
#define SHARDFLOW_TAR_H

#include <stddef.h>
#include <stdint.h>

/* Offsets count from the member's start. */
typedef struct {
    size_t name, name_length, data, size, end;
} Member;

/* 1 if `bytes` start with a whole, sound, regular file with a short name, after at most a PAX record of its time. */
int plain_member(const uint8_t *bytes, size_t length, Member *member);

#endif
