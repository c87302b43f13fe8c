/* Moving many small fields at a time. _c.pyi describes each function. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

PyObject *py_cut(PyObject *self, PyObject *args);
PyObject *py_bodies(PyObject *self, PyObject *args);
PyObject *py_json_array(PyObject *self, PyObject *args);
PyObject *py_widen(PyObject *self, PyObject *args);
PyObject *py_condense(PyObject *self, PyObject *args);
PyObject *py_spread(PyObject *self, PyObject *args);
