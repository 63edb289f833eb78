#pragma once

#include <Python.h>

#include "toy/toy.h"

static PyMethodDef methods[] = {
    {"answer", [](PyObject*, PyObject*) { return PyLong_FromLong(pk_toy_answer_cpu()); },
     METH_NOARGS},
    {"register_autograd_node", [](PyObject*, PyObject*) { Py_RETURN_NONE; }, METH_VARARGS},
    {},
};
