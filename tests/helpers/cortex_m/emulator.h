#pragma once
#include <stdint.h>

#ifdef __cplusplus
extern "C"
#endif
/* Returns the number of instructions that have run since reset, to within 2. */
uint32_t get_instruction_count(void);
