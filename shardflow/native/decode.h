/* Decoding only the wanted part of a JPEG. Nothing here touches Python. */
#ifndef SHARDFLOW_DECODE_H
#define SHARDFLOW_DECODE_H

#include <stddef.h>
#include <stdint.h>

#include "resize.h"

typedef struct {
    double left, top, right, bottom; /* the box, in pixels of the whole image */
    int flip, width, height;
    Filter filter;
    uint8_t *out; /* 3 x height x width */
    Axis x, y;    /* zeroed by the caller; `decode` makes and frees them */
} Crop;

typedef struct {
    const uint8_t *data;
    size_t length;
    Crop *crops; /* all are made from one decode */
    int count;
    char error[200]; /* empty after a success */
} Job;

/* 1 with the size for a complete JPEG that `decode` can turn into RGB, else 0. */
int measure(const uint8_t *data, size_t length, int *width, int *height);
void decode(Job *job, int simd);

#endif
