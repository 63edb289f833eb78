#include "toy/toy.h"

PK_EXPORT int pk_toy_answer_cpu(void) { return 42; }
