#include "runs.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "tar.h"

#define MOST_FIELDS 16
#define LARGEST_MEMBER (16 << 10)
#define FEWEST_SAMPLES 8

/* A small member whose name needs none of the grouping's special rules. */
typedef struct {
    const char *name;
    size_t key_length, name_length;
    size_t start, data, size, end; /* in the buffer */
} Part;

static int read_part(const char *buffer, size_t length, size_t at, Part *part) {
    Member m;
    if (at >= length || !plain_member((const uint8_t *)buffer + at, length - at, &m) || m.size > LARGEST_MEMBER) return 0;
    const char *name = buffer + at + m.name;
    size_t stem = 0, dot = 0;
    for (size_t i = 0; i < m.name_length; i++) {
        if ((uint8_t)name[i] > 127 || (i && name[i] == '_' && name[i - 1] == '_')) return 0;
        if (name[i] == '/') stem = i + 1;
    }
    for (dot = stem; dot < m.name_length && name[dot] != '.';) dot++;
    if (dot == stem || dot + 1 >= m.name_length) return 0;
    for (size_t i = dot; i < m.name_length; i++)
        if (name[i] >= 'A' && name[i] <= 'Z') return 0;
    *part = (Part){name, dot, m.name_length, at, at + m.data, m.size, at + m.end};
    return 1;
}

static int same_key(const Part *a, const Part *b) {
    return a->key_length == b->key_length && !memcmp(a->name, b->name, a->key_length);
}

static int same_field(const Part *a, const Part *b) {
    size_t length = a->name_length - a->key_length;
    return length == b->name_length - b->key_length && !memcmp(a->name + a->key_length, b->name + b->key_length, length);
}

static int are_distinct(const Part *parts, size_t count) {
    for (size_t i = 0; i < count; i++)
        for (size_t j = 0; j < i; j++)
            if (same_field(parts + i, parts + j)) return 0;
    return 1;
}

/* Fills `parts` and gives the number of samples. One counts only once a member with another key has followed it. */
static size_t scan(const char *buffer, size_t length, size_t at, Part *parts, size_t *width) {
    Part first;
    if (!read_part(buffer, length, at, &first)) return 0;
    /* The first key may go on from before the buffer, so its members are left to the caller. */
    for (parts[0] = first; same_key(parts, &first);)
        if (!read_part(buffer, length, parts[0].end, parts)) return 0;
    size_t samples = 0, begin = 0;
    for (size_t i = 1; read_part(buffer, length, parts[i - 1].end, parts + i); i++) {
        size_t count = i - begin;
        if (same_key(parts + i, parts + begin)) {
            if (count >= MOST_FIELDS) break;
            continue;
        }
        if (!samples) {
            if (!are_distinct(parts, count)) break;
            *width = count;
        }
        size_t alike = 0;
        while (count == *width && alike < count && same_field(parts + alike, parts + begin + alike)) alike++;
        if (alike < *width) break;
        samples++;
        begin = i;
    }
    return samples;
}

static PyObject *names(const Part *parts, size_t count, size_t step, int fields) {
    PyObject *list = PyList_New(count);
    for (size_t i = 0; list && i < count; i++) {
        const Part *part = parts + i * step;
        size_t from = fields ? part->key_length + 1 : 0, to = fields ? part->name_length : part->key_length;
        PyObject *name = PyUnicode_DecodeASCII(part->name + from, to - from, NULL);
        if (name) PyList_SetItem(list, i, name);
        else Py_CLEAR(list);
    }
    return list;
}

static PyObject *describe(const char *buffer, int64_t base, const Part *parts, size_t samples, size_t width) {
    size_t count = samples * width, total = 0;
    for (size_t i = 0; i < count; i++) total += parts[i].size;
    PyObject *keys = names(parts, samples, width, 0);
    PyObject *fields = keys ? names(parts, width, 1, 1) : NULL;
    PyObject *table = fields ? PyBytes_FromStringAndSize(NULL, samples * (2 + width) * sizeof(int64_t)) : NULL;
    PyObject *data = table ? PyBytes_FromStringAndSize(NULL, total) : NULL;
    PyObject *result = NULL;
    if (data) {
        char *row = PyBytes_AsString(table), *out = PyBytes_AsString(data);
        for (const Part *sample = parts; sample < parts + count; sample += width) {
            const Part *last = sample + width - 1;
            int64_t numbers[2 + MOST_FIELDS] = {base + sample->start, base + last->data + last->size};
            for (size_t i = 0; i < width; i++) {
                numbers[2 + i] = sample[i].size;
                memcpy(out, buffer + sample[i].data, sample[i].size);
                out += sample[i].size;
            }
            memcpy(row, numbers, (2 + width) * sizeof(int64_t));
            row += (2 + width) * sizeof(int64_t);
        }
        result = Py_BuildValue("OOOO", keys, fields, table, data);
    }
    Py_XDECREF(keys);
    Py_XDECREF(fields);
    Py_XDECREF(table);
    Py_XDECREF(data);
    return result;
}

PyObject *py_run(PyObject *self, PyObject *args) {
    const char *buffer;
    Py_ssize_t length, at;
    long long base;
    if (!PyArg_ParseTuple(args, "y#nL", &buffer, &length, &at, &base)) return NULL;
    if (at < 0 || length - at < 512 * FEWEST_SAMPLES) Py_RETURN_NONE;
    Part first;
    if (!read_part(buffer, length, at, &first)) Py_RETURN_NONE;
    Part *parts = malloc(((length - at) / 512 + 2) * sizeof *parts); /* a member takes at least one header */
    if (!parts) return PyErr_NoMemory();
    size_t width = 0, samples;
    Py_BEGIN_ALLOW_THREADS
    samples = scan(buffer, length, at, parts, &width);
    Py_END_ALLOW_THREADS
    PyObject *result = samples >= FEWEST_SAMPLES ? describe(buffer, base, parts, samples, width) : Py_BuildValue("");
    free(parts);
    return result;
}
