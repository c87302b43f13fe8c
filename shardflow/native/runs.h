/* Whole runs of small, alike samples out of a TAR's bytes; _c.pyi describes it. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

PyObject *py_run(PyObject *self, PyObject *args);
