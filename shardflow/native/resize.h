/* Resampling from interleaved RGB to planar RGB, with Pillow's filters. */
#ifndef SHARDFLOW_RESIZE_H
#define SHARDFLOW_RESIZE_H

#include <stddef.h>
#include <stdint.h>

/* The vector kernels may read this far past the last source pixel. */
#define RESIZE_SLACK 64

typedef enum { BILINEAR, BICUBIC, NEAREST, FILTERS } Filter;

/* How each output pixel along one axis is mixed from `taps` consecutive source pixels. */
typedef struct {
    int size, taps;
    int low, high;    /* the source pixels used: [low, high) */
    int32_t *first;   /* per output pixel, relative to `low` */
    int32_t *count;   /* its taps with a weight; the rest are zero */
    int16_t *weights; /* size x taps, in fixed point */
} Axis;

/* Map [from, to) of an axis `extent` long onto `size` pixels. Returns 0 when out of memory. */
int axis_init(Axis *axis, double from, double to, int extent, int size, int flip, Filter filter);
void axis_free(Axis *axis);

/* `source` points at pixel (x->low, y->low). Every kernel gives the same bytes. Returns 0 when out of memory. */
int resize(const uint8_t *source, size_t stride, const Axis *x, const Axis *y, uint8_t *out, int simd);

/* The kernel that `simd` selects on this CPU. */
const char *resize_kernel(void);

#endif
