#include "decode.h"

#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <jpeglib.h>

#include <jerror.h>

/* A progressive file can ask for any number of passes over the image. */
#define MAX_SCANS 500
/* Chroma is smoothed from neighbouring pixels, so those at the edge of a crop come out differently. */
#define MARGIN 4

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef struct {
    struct jpeg_decompress_struct jpeg; /* first, since the callbacks cast it back */
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf escape;
    char message[JMSG_LENGTH_MAX];
    int width, height;
    uint8_t *pixels;
} Decoder;

static void fail(Decoder *d, const char *message) {
    snprintf(d->message, sizeof d->message, "%s", message);
    longjmp(d->escape, 1);
}

static void on_error(j_common_ptr jpeg) {
    char message[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, message);
    fail((Decoder *)jpeg, message);
}

/* libjpeg only warns about missing data, and fills in grey. Its other warnings come from usable files. */
static void on_message(j_common_ptr jpeg, int level) {
    int code = jpeg->err->msg_code;
    if (level < 0 && (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER)) fail((Decoder *)jpeg, "its data ends early");
}

static void on_progress(j_common_ptr jpeg) {
    if (((Decoder *)jpeg)->jpeg.input_scan_number > MAX_SCANS) fail((Decoder *)jpeg, "it has over 500 scans");
}

/* Run `work` on the opened file. Returns 0, with a message, if it or libjpeg gave up. */
static int guarded(Decoder *d, Job *job, void (*work)(Decoder *, Job *, int), int simd) {
    memset(d, 0, sizeof *d);
    d->jpeg.err = jpeg_std_error(&d->errors);
    d->errors.error_exit = on_error;
    d->errors.emit_message = on_message;
    d->progress.progress_monitor = on_progress;
    if (!setjmp(d->escape)) {
        jpeg_create_decompress(&d->jpeg);
        d->jpeg.progress = &d->progress;
        jpeg_mem_src(&d->jpeg, job->data, job->length);
        jpeg_read_header(&d->jpeg, TRUE);
        work(d, job, simd);
    }
    jpeg_destroy_decompress(&d->jpeg); /* not jpeg_finish_decompress: rows below the box stay unread */
    for (int i = 0; i < job->count; i++) {
        axis_free(&job->crops[i].x);
        axis_free(&job->crops[i].y);
    }
    free(d->pixels);
    return !d->message[0];
}

static void read_size(Decoder *d, Job *job, int simd) {
    (void)simd;
    J_COLOR_SPACE space = d->jpeg.jpeg_color_space;
    if (d->jpeg.data_precision != 8 || (space != JCS_GRAYSCALE && space != JCS_YCbCr && space != JCS_RGB))
        fail(d, "unsupported");
    /* A cut below the box would go unseen, so look for the end marker first. Padding may follow it. */
    const uint8_t *end = job->data + job->length - 2, *scan = d->jpeg.src->next_input_byte;
    while (end >= scan && !(end[0] == 0xFF && end[1] == JPEG_EOI)) end--;
    if (end < scan) fail(d, "unfinished");
    d->width = (int)d->jpeg.image_width;
    d->height = (int)d->jpeg.image_height;
}

/* By how much libjpeg may scale down. Its filter is too blunt for the others, by several grey levels on text. */
static int largest_shrink(const Crop *crop) {
    int shrink = 1;
    while (crop->filter == BILINEAR && shrink < 8 && crop->right - crop->left >= 2.0 * shrink * crop->width &&
           crop->bottom - crop->top >= 2.0 * shrink * crop->height)
        shrink *= 2;
    return shrink;
}

/* Before version 3, libjpeg-turbo leaves part of a cropped row unwritten where chroma is sampled 4x2 or 2x4. */
static int can_crop_rows(const struct jpeg_decompress_struct *jpeg) {
    return jpeg->max_h_samp_factor <= 2 && jpeg->max_v_samp_factor <= 2;
}

static void read_crops(Decoder *d, Job *job, int simd) {
    struct jpeg_decompress_struct *jpeg = &d->jpeg;
    Crop *crops = job->crops, *end = crops + job->count;
    int shrink = 8;
    for (Crop *c = crops; c < end; c++) {
        if (!(0 <= c->left && c->left < c->right && c->right <= jpeg->image_width && 0 <= c->top &&
              c->top < c->bottom && c->bottom <= jpeg->image_height))
            fail(d, "the box is outside the image");
        shrink = MIN(shrink, largest_shrink(c));
    }
    jpeg->scale_num = 1;
    jpeg->scale_denom = shrink;
    jpeg->out_color_space = JCS_RGB;
    jpeg_start_decompress(jpeg);

    int full_width = (int)jpeg->output_width, full_height = (int)jpeg->output_height;
    int low = full_width, high = 0, top = full_height, bottom = 0; /* what any crop needs */
    for (Crop *c = crops; c < end; c++) {
        if (!axis_init(&c->x, c->left / shrink, c->right / shrink, full_width, c->width, c->flip, c->filter) ||
            !axis_init(&c->y, c->top / shrink, c->bottom / shrink, full_height, c->height, 0, c->filter))
            fail(d, "out of memory");
        low = MIN(low, c->x.low);
        high = MAX(high, c->x.high);
        top = MIN(top, c->y.low);
        bottom = MAX(bottom, c->y.high);
    }

    JDIMENSION left = 0, width = full_width;
    if (can_crop_rows(jpeg)) {
        left = MAX(low - MARGIN, 0);
        width = MIN(high + MARGIN, full_width) - left;
        jpeg_crop_scanline(jpeg, &left, &width); /* widens both to whole blocks */
    }

    size_t stride = ((size_t)3 * width + 63) & ~(size_t)63;
    int rows = bottom - top;
    d->pixels = malloc(stride * rows + RESIZE_SLACK);
    if (!d->pixels) fail(d, "out of memory");
    if (top) jpeg_skip_scanlines(jpeg, top);
    for (int done = 0; done < rows;) {
        JSAMPROW lines[16];
        int wanted = MIN(rows - done, 16);
        for (int i = 0; i < wanted; i++) lines[i] = d->pixels + (done + i) * stride;
        int got = (int)jpeg_read_scanlines(jpeg, lines, wanted);
        if (!got) fail(d, "its data ends early");
        done += got;
    }
    for (Crop *c = crops; c < end; c++) {
        const uint8_t *source = d->pixels + (c->y.low - top) * stride + 3 * (c->x.low - left);
        if (!resize(source, stride, &c->x, &c->y, c->out, simd)) fail(d, "out of memory");
    }
}

int measure(const uint8_t *data, size_t length, int *width, int *height) {
    Decoder d;
    Job job = {.data = data, .length = length};
    if (!guarded(&d, &job, read_size, 0)) return 0;
    *width = d.width;
    *height = d.height;
    return 1;
}

void decode(Job *job, int simd) {
    Decoder d;
    guarded(&d, job, read_crops, simd);
    snprintf(job->error, sizeof job->error, "%s", d.message);
}
