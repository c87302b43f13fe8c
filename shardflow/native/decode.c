#include "decode.h"

#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <jpeglib.h>

#include <jerror.h>

#include "resize.h"

/* A progressive file can ask for any number of passes over the image. */
#define MAX_SCANS 500
/* Chroma is smoothed from neighbouring pixels, so those at the edge of a crop come out differently. */
#define MARGIN 4

typedef struct {
    struct jpeg_decompress_struct jpeg; /* first, since the callbacks cast it back */
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf escape;
    char message[JMSG_LENGTH_MAX];
    Axis x, y;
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
    axis_free(&d->x);
    axis_free(&d->y);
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
    job->width = (int)d->jpeg.image_width;
    job->height = (int)d->jpeg.image_height;
}

static void read_box(Decoder *d, Job *job, int simd) {
    struct jpeg_decompress_struct *jpeg = &d->jpeg;
    if (!(0 <= job->left && job->left < job->right && job->right <= jpeg->image_width && 0 <= job->top &&
          job->top < job->bottom && job->bottom <= jpeg->image_height))
        fail(d, "the box is outside the image");

    int shrink = 1;
    while (shrink < 8 && job->right - job->left >= 2.0 * shrink * job->width &&
           job->bottom - job->top >= 2.0 * shrink * job->height)
        shrink *= 2;
    jpeg->scale_num = 1;
    jpeg->scale_denom = shrink;
    jpeg->out_color_space = JCS_RGB;
    jpeg_start_decompress(jpeg);

    int full = (int)jpeg->output_width;
    if (!axis_init(&d->x, job->left / shrink, job->right / shrink, full, job->width, job->flip) ||
        !axis_init(&d->y, job->top / shrink, job->bottom / shrink, (int)jpeg->output_height, job->height, 0))
        fail(d, "out of memory");

    JDIMENSION left = d->x.low > MARGIN ? d->x.low - MARGIN : 0;
    JDIMENSION width = (d->x.high + MARGIN < full ? d->x.high + MARGIN : full) - left;
    jpeg_crop_scanline(jpeg, &left, &width); /* widens both to whole blocks */

    size_t stride = ((size_t)3 * width + 63) & ~(size_t)63;
    int rows = d->y.high - d->y.low;
    d->pixels = malloc(stride * rows + RESIZE_SLACK);
    if (!d->pixels) fail(d, "out of memory");
    if (d->y.low) jpeg_skip_scanlines(jpeg, d->y.low);
    for (int done = 0; done < rows;) {
        JSAMPROW lines[16];
        int wanted = rows - done < 16 ? rows - done : 16;
        for (int i = 0; i < wanted; i++) lines[i] = d->pixels + (done + i) * stride;
        int got = (int)jpeg_read_scanlines(jpeg, lines, wanted);
        if (!got) fail(d, "its data ends early");
        done += got;
    }
    if (!resize(d->pixels + 3 * (d->x.low - left), stride, &d->x, &d->y, job->out, simd)) fail(d, "out of memory");
}

int measure(const uint8_t *data, size_t length, int *width, int *height) {
    Decoder d;
    Job job = {.data = data, .length = length};
    if (!guarded(&d, &job, read_size, 0)) return 0;
    *width = job.width;
    *height = job.height;
    return 1;
}

void decode(Job *job, int simd) {
    Decoder d;
    guarded(&d, job, read_box, simd);
    snprintf(job->error, sizeof job->error, "%s", d.message);
}
