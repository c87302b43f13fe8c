/* The Python face of the extension; _c.pyi describes it. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "checksum.h"
#include "decode.h"
#include "resize.h"
#include "runs.h"
#include "spans.h"
#include "tar.h"

static PyObject *py_measure(PyObject *self, PyObject *args) {
    const char *data;
    Py_ssize_t length;
    int width, height;
    if (!PyArg_ParseTuple(args, "y#", &data, &length)) return NULL;
    if (!measure((const uint8_t *)data, length, &width, &height)) Py_RETURN_NONE;
    return Py_BuildValue("ii", width, height);
}

static int parse_crop(PyObject *item, Crop *crop) {
    int filter;
    unsigned long long out; /* an address: the limited API of Python 3.10 has no writable buffers */
    if (!PyArg_ParseTuple(item, "(dddd)piiiK", &crop->left, &crop->top, &crop->right, &crop->bottom, &crop->flip,
                          &crop->width, &crop->height, &filter, &out))
        return 0;
    if (crop->width < 1 || crop->height < 1 || filter < 0 || filter >= FILTERS) {
        PyErr_SetString(PyExc_ValueError, "the output is empty, or there is no such filter");
        return 0;
    }
    crop->filter = (Filter)filter;
    crop->out = (uint8_t *)(uintptr_t)out;
    return 1;
}

/* The caller frees `job->crops`, also after a failure. */
static int parse_job(PyObject *item, Job *job) {
    Py_ssize_t length;
    PyObject *crops;
    if (!PyArg_ParseTuple(item, "y#O!", &job->data, &length, &PyTuple_Type, &crops)) return 0;
    Py_ssize_t count = PyTuple_Size(crops);
    if (count < 1 || count > INT_MAX) {
        PyErr_SetString(PyExc_ValueError, "a job needs a crop");
        return 0;
    }
    job->length = length;
    job->count = (int)count;
    if (!(job->crops = calloc(count, sizeof(Crop)))) return PyErr_NoMemory() != NULL;
    for (int i = 0; i < job->count; i++)
        if (!parse_crop(PyTuple_GetItem(crops, i), job->crops + i)) return 0;
    return 1;
}

static PyObject *py_decode(PyObject *self, PyObject *args) {
    PyObject *items, *result = NULL;
    int simd = 1;
    if (!PyArg_ParseTuple(args, "O!|p", &PyTuple_Type, &items, &simd)) return NULL;
    Py_ssize_t count = PyTuple_Size(items), parsed = 0;
    Job *jobs = calloc(count + 1, sizeof(Job));
    if (!jobs) return PyErr_NoMemory();
    while (parsed < count && parse_job(PyTuple_GetItem(items, parsed), jobs + parsed)) parsed++;
    if (parsed == count) {
        /* Once for all jobs: taking the GIL back from a busy training loop can cost milliseconds. */
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t i = 0; i < count; i++) decode(jobs + i, simd);
        Py_END_ALLOW_THREADS
        result = PyList_New(count);
        for (Py_ssize_t i = 0; result && i < count; i++) {
            PyObject *error = PyUnicode_FromString(jobs[i].error);
            if (error) PyList_SetItem(result, i, error);
            else Py_CLEAR(result);
        }
    }
    for (Py_ssize_t i = 0; i < count; i++) free(jobs[i].crops);
    free(jobs);
    return result;
}

static PyObject *py_members(PyObject *self, PyObject *args) {
    const char *buffer;
    Py_ssize_t length, at;
    long long base, largest;
    if (!PyArg_ParseTuple(args, "y#nLL", &buffer, &length, &at, &base, &largest)) return NULL;
    PyObject *found = PyList_New(0);
    Member m;
    while (found && 0 <= at && at < length && plain_member((const uint8_t *)buffer + at, length - at, &m) &&
           (long long)m.size <= largest) {
        PyObject *name = PyUnicode_DecodeUTF8(buffer + at + m.name, m.name_length, "surrogateescape");
        PyObject *member = Py_BuildValue("NLLy#O", name, base + at, base + at + (long long)m.data,
                                         buffer + at + m.data, (Py_ssize_t)m.size, Py_None);
        if (!member || PyList_Append(found, member) < 0) Py_CLEAR(found);
        Py_XDECREF(member);
        at += m.end;
    }
    return Py_BuildValue("Nn", found, at);
}

static PyObject *py_checksums_hold(PyObject *self, PyObject *args) {
    const char *data, *rows;
    Py_ssize_t length, size;
    uint64_t row[3]; /* start, end and checksum */
    int all = 1;
    if (!PyArg_ParseTuple(args, "y#y#", &data, &length, &rows, &size)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    for (size_t i = 0; all && i < size / sizeof row; i++) {
        memcpy(row, rows + i * sizeof row, sizeof row);
        all = row[0] <= row[1] && row[1] <= (uint64_t)length &&
              checksum_holds((const uint8_t *)data + row[0], row[1] - row[0], row[2]);
    }
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(all);
}

#define LONG_INTEGER 19
#define DIGIT(c) ((unsigned char)((c) - '0') < 10)

static PyObject *py_has_long_integer(PyObject *self, PyObject *args) {
    const char *text;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(args, "y#", &text, &length)) return NULL;
    for (Py_ssize_t at = LONG_INTEGER - 1; at < length; at += LONG_INTEGER) { /* any run that long has such a place */
        if (!DIGIT(text[at])) continue;
        Py_ssize_t start = at;
        while (start && DIGIT(text[start - 1])) start--;
        while (at < length && DIGIT(text[at])) at++;
        if (at - start >= LONG_INTEGER && (!start || text[start - 1] != '.')) Py_RETURN_TRUE;
    }
    Py_RETURN_FALSE;
}

static PyObject *py_kernel(PyObject *self, PyObject *unused) { return PyUnicode_FromString(resize_kernel()); }

static PyMethodDef methods[] = {
    {"measure", py_measure, METH_VARARGS, NULL},
    {"decode", py_decode, METH_VARARGS, NULL},
    {"cut", py_cut, METH_VARARGS, NULL},
    {"bodies", py_bodies, METH_VARARGS, NULL},
    {"json_array", py_json_array, METH_VARARGS, NULL},
    {"widen", py_widen, METH_VARARGS, NULL},
    {"condense", py_condense, METH_VARARGS, NULL},
    {"spread", py_spread, METH_VARARGS, NULL},
    {"members", py_members, METH_VARARGS, NULL},
    {"run", py_run, METH_VARARGS, NULL},
    {"checksums_hold", py_checksums_hold, METH_VARARGS, NULL},
    {"has_long_integer", py_has_long_integer, METH_VARARGS, NULL},
    {"kernel", py_kernel, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_c", NULL, 0, methods};

PyMODINIT_FUNC PyInit__c(void) { return PyModule_Create(&module); }
