// The builder's tests compile this extension, which takes a second as it includes no Paddle.
#pragma once

#include "common/api.h"

PK_EXPORT int pk_toy_answer_cpu(void);
