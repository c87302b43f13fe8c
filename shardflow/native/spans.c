#include "spans.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    int64_t buffer, low, high;
} Span;

typedef struct {
    const char *from;
    char *to;
    Py_ssize_t length;
} Move;

/* Shuffled samples lie all over memory. Asking for the next few early lets those cache misses overlap. */
#define AHEAD 6
#define AHEAD_BYTES 1024
/* Copying less than this is quicker than handing the GIL over and taking it back. */
#define LONG_COPY (512 << 10)

/* As a function of its own it would seem to do nothing, and GCC would drop the calls. */
__attribute__((always_inline)) static inline void look_ahead(const Move *moves, Py_ssize_t i, Py_ssize_t count) {
    if (i + AHEAD >= count) return;
    const Move *move = moves + i + AHEAD;
    for (Py_ssize_t at = 0; at < move->length && at < AHEAD_BYTES; at += 64) __builtin_prefetch(move->from + at);
}

/* Leaves out `header`, and gives 0 if a source does not start with it. No move is shorter than the header. */
static int copy(const Move *moves, Py_ssize_t count, Py_ssize_t total, const char *header, Py_ssize_t skip) {
    PyThreadState *thread = total >= LONG_COPY ? PyEval_SaveThread() : NULL;
    Py_ssize_t i = 0;
    for (; i < count && !memcmp(moves[i].from, header, skip); i++) {
        look_ahead(moves, i, count);
        memcpy(moves[i].to, moves[i].from + skip, moves[i].length - skip);
    }
    if (thread) PyEval_RestoreThread(thread);
    return i == count;
}

static void *refuse(const char *why) {
    PyErr_SetString(PyExc_ValueError, why);
    return NULL;
}

/* The source of each span, to be freed by the caller, or NULL with an exception set. */
static Move *locate(PyObject *buffers, const char *spans, Py_ssize_t count, Py_ssize_t *total) {
    Move *moves = malloc((count + 1) * sizeof *moves);
    if (!moves) return (Move *)PyErr_NoMemory();
    *total = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        Span span;
        char *data;
        Py_ssize_t length;
        memcpy(&span, spans + i * sizeof span, sizeof span);
        PyObject *buffer = PyList_GetItem(buffers, (Py_ssize_t)span.buffer);
        if (!buffer || PyBytes_AsStringAndSize(buffer, &data, &length) < 0 ||
            ((span.low < 0 || span.low > span.high || span.high > length) && !refuse("a span is outside its buffer"))) {
            free(moves);
            return NULL;
        }
        moves[i] = (Move){data + span.low, NULL, (Py_ssize_t)(span.high - span.low)};
        *total += moves[i].length;
    }
    return moves;
}

PyObject *py_cut(PyObject *self, PyObject *args) {
    PyObject *buffers;
    const char *spans;
    Py_ssize_t size, total;
    int text = 0;
    if (!PyArg_ParseTuple(args, "O!y#|p", &PyList_Type, &buffers, &spans, &size, &text)) return NULL;
    Py_ssize_t count = size / sizeof(Span);
    Move *moves = locate(buffers, spans, count, &total);
    PyObject *result = moves ? PyList_New(count) : NULL;
    for (Py_ssize_t i = 0; result && i < count; i++) {
        if (text) look_ahead(moves, i, count);
        PyObject *value = text ? PyUnicode_DecodeUTF8(moves[i].from, moves[i].length, NULL)
                               : PyBytes_FromStringAndSize(NULL, moves[i].length);
        if (value && !text) moves[i].to = PyBytes_AsString(value);
        if (value) PyList_SetItem(result, i, value);
        else Py_CLEAR(result);
    }
    if (result && !text) copy(moves, count, total, "", 0);
    free(moves);
    return result;
}

PyObject *py_bodies(PyObject *self, PyObject *args) {
    PyObject *buffers, *result = NULL;
    const char *spans, *header;
    Py_ssize_t size, skip, length, total, alike = 0;
    if (!PyArg_ParseTuple(args, "O!y#y#n", &PyList_Type, &buffers, &spans, &size, &header, &skip, &length)) return NULL;
    Py_ssize_t count = size / sizeof(Span);
    Move *moves = locate(buffers, spans, count, &total);
    if (!moves) return NULL;
    while (alike < count && moves[alike].length == length) alike++;
    if (alike == count && skip <= length && (result = PyByteArray_FromStringAndSize(NULL, total - count * skip))) {
        for (Py_ssize_t i = 0; i < count; i++) moves[i].to = PyByteArray_AsString(result) + i * (length - skip);
        if (!copy(moves, count, total, header, skip)) Py_CLEAR(result);
    }
    free(moves);
    if (result || PyErr_Occurred()) return result;
    Py_RETURN_NONE;
}

/* The common case: no inner braces or escapes, and every string closed. The compiler does many bytes at once. */
static int is_flat_object(const char *text, Py_ssize_t length) {
    uint8_t quotes = 0, others = 0;
    for (Py_ssize_t at = 1; at < length - 1; at++) {
        quotes += text[at] == '"';
        others |= (text[at] == '{') | (text[at] == '}') | (text[at] == '\\');
    }
    return text[length - 1] == '}' && !others && quotes % 2 == 0;
}

/* Whether the text opens a brace with its first byte, and closes that one with its last. */
static int is_one_object(const char *text, Py_ssize_t length) {
    if (length < 2 || text[0] != '{') return 0;
    if (is_flat_object(text, length)) return 1;
    Py_ssize_t depth = 0;
    for (Py_ssize_t at = 0; at < length; at++) {
        char c = text[at];
        if (c == '"') {
            while (++at < length && text[at] != '"') at += text[at] == '\\';
        } else if (c == '{') {
            depth++;
        } else if (c == '}' && !--depth) {
            return at == length - 1;
        }
    }
    return 0;
}

PyObject *py_json_array(PyObject *self, PyObject *args) {
    PyObject *buffers;
    const char *spans;
    Py_ssize_t size, most, total, i = 0;
    if (!PyArg_ParseTuple(args, "O!y#n", &PyList_Type, &buffers, &spans, &size, &most)) return NULL;
    Py_ssize_t count = size / sizeof(Span);
    Move *moves = locate(buffers, spans, count, &total);
    if (!moves) return NULL;
    PyObject *result = count && total <= most ? PyBytes_FromStringAndSize(NULL, total + count + 1) : NULL;
    if (result) {
        char *out = PyBytes_AsString(result);
        for (; i < count && is_one_object(moves[i].from, moves[i].length); i++) {
            look_ahead(moves, i, count);
            *out++ = i ? ',' : '[';
            memcpy(out, moves[i].from, moves[i].length);
            out += moves[i].length;
        }
        *out = ']';
        if (i < count) Py_CLEAR(result);
    }
    free(moves);
    if (result || PyErr_Occurred()) return result;
    Py_RETURN_NONE;
}

#define WIDEN(type)                                                \
    for (Py_ssize_t at = 0; at < values; at++) {                   \
        type value;                                                \
        memcpy(&value, from + at * sizeof value, sizeof value);    \
        to[at] = value;                                            \
    }

static void widen_row(const char *restrict from, int64_t *restrict to, Py_ssize_t values, Py_ssize_t width) {
    if (width == 1) WIDEN(uint8_t)
    if (width == 2) WIDEN(uint16_t)
    if (width == 4) WIDEN(uint32_t)
}

PyObject *py_widen(PyObject *self, PyObject *args) {
    PyObject *buffers;
    const char *spans;
    Py_ssize_t size, width, length, total, fitting = 0;
    long long pad;
    unsigned long long address;
    if (!PyArg_ParseTuple(args, "O!y#nnLK", &PyList_Type, &buffers, &spans, &size, &width, &length, &pad, &address))
        return NULL;
    if (width != 1 && width != 2 && width != 4) return refuse("a value has 1, 2 or 4 bytes");
    Py_ssize_t count = size / sizeof(Span);
    Move *moves = locate(buffers, spans, count, &total);
    if (!moves) return NULL;
    while (fitting < count && moves[fitting].length / width <= length) fitting++;
    PyThreadState *thread = count * length * (Py_ssize_t)sizeof(int64_t) >= LONG_COPY ? PyEval_SaveThread() : NULL;
    for (Py_ssize_t i = 0; fitting == count && i < count; i++) {
        int64_t *row = (int64_t *)(uintptr_t)address + i * length;
        Py_ssize_t values = moves[i].length / width;
        look_ahead(moves, i, count);
        widen_row(moves[i].from, row, values, width);
        while (values < length) row[values++] = pad;
    }
    if (thread) PyEval_RestoreThread(thread);
    free(moves);
    if (fitting < count) return refuse("a span is longer than a row");
    Py_RETURN_NONE;
}

PyObject *py_condense(PyObject *self, PyObject *args) {
    PyObject *buffers;
    const char *spans;
    Py_ssize_t size, total, at = 0;
    if (!PyArg_ParseTuple(args, "O!y#", &PyList_Type, &buffers, &spans, &size)) return NULL;
    Py_ssize_t count = size / sizeof(Span);
    Move *moves = locate(buffers, spans, count, &total);
    PyObject *data = moves ? PyBytes_FromStringAndSize(NULL, total) : NULL;
    PyObject *places = data ? PyBytes_FromStringAndSize(NULL, count * sizeof(Span)) : NULL;
    for (Py_ssize_t i = 0; places && i < count; at += moves[i++].length) {
        moves[i].to = PyBytes_AsString(data) + at;
        memcpy(PyBytes_AsString(places) + i * sizeof(Span), &(Span){0, at, at + moves[i].length}, sizeof(Span));
    }
    if (places) copy(moves, count, total, "", 0);
    free(moves);
    PyObject *result = places ? Py_BuildValue("[O]O", data, places) : NULL;
    Py_XDECREF(data);
    Py_XDECREF(places);
    return result;
}

typedef struct {
    int64_t slot, low, high;
} Placing;

#define MOST_TIERS 64
#define LONG_SPREAD (64 << 10) /* less than LONG_COPY, since it writes to memory that is in no cache */
#define ALIGNED(size) (((size) + 7) & ~7) /* Python decodes text a word at a time only from such addresses */

PyObject *py_spread(PyObject *self, PyObject *args) {
    PyObject *table, *result;
    const char *data, *rows;
    char *starts[MOST_TIERS];
    Py_ssize_t length, size, tiers, first, total = 0, sizes[MOST_TIERS] = {0};
    Placing row;
    int64_t previous = -1; /* a row with the slot of the one before it goes on with that value */
    if (!PyArg_ParseTuple(args, "y#y#Ynn", &data, &length, &rows, &size, &table, &tiers, &first)) return NULL;
    Py_ssize_t count = size / sizeof row, slots = PyByteArray_Size(table) / sizeof(Span);
    if (tiers < 1 || tiers > MOST_TIERS) return refuse("the number of tiers is out of range");
    for (Py_ssize_t i = 0; i < count; i++) {
        memcpy(&row, rows + i * sizeof row, sizeof row);
        if (row.slot < 0 || row.slot >= slots || row.low < 0 || row.low > row.high || row.high > length)
            return refuse("a span is outside its buffer");
        Py_ssize_t *end = &sizes[row.slot * tiers / slots];
        *end = (row.slot == previous ? *end : ALIGNED(*end)) + row.high - row.low;
        previous = row.slot;
    }
    result = PyList_New(tiers);
    for (Py_ssize_t tier = 0; result && tier < tiers; tier++) {
        PyObject *buffer = PyBytes_FromStringAndSize(NULL, sizes[tier]);
        if (!buffer) Py_CLEAR(result);
        else starts[tier] = PyBytes_AsString(buffer), PyList_SetItem(result, tier, buffer);
        total += sizes[tier];
        sizes[tier] = 0;
    }
    if (!result) return NULL;
    char *spans = PyByteArray_AsString(table);
    Py_ssize_t start = 0;
    previous = -1;
    PyThreadState *thread = total >= LONG_SPREAD ? PyEval_SaveThread() : NULL;
    for (Py_ssize_t i = 0; i < count; i++) {
        memcpy(&row, rows + i * sizeof row, sizeof row);
        Py_ssize_t tier = row.slot * tiers / slots, bytes = row.high - row.low;
        if (row.slot != previous) start = sizes[tier] = ALIGNED(sizes[tier]);
        memcpy(starts[tier] + sizes[tier], data + row.low, bytes);
        sizes[tier] += bytes;
        memcpy(spans + row.slot * sizeof(Span), &(Span){first + tier, start, sizes[tier]}, sizeof(Span));
        previous = row.slot;
    }
    if (thread) PyEval_RestoreThread(thread);
    return result;
}
