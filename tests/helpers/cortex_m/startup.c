/* Starts a program on QEMU's mps2-an386, a Cortex-M4. Standard input and output are files on the host. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "emulator.h"

#define CPACR (*(volatile uint32_t *)0xE000ED88)
#define TIMER ((volatile uint32_t *)0x40000000)
enum { TIMER_CONTROL, TIMER_VALUE, TIMER_RELOAD };

extern char stack_top[];
void initialise_monitor_handles(void);
void __libc_init_array(void);
int main(void);

void *__dso_handle;
void _init(void) {}
void _fini(void) {}

/* The timer counts down once in 40 ns, and `-icount shift=5` makes an instruction take 32 ns. */
uint32_t get_instruction_count(void) { return (uint32_t)((uint64_t)~TIMER[TIMER_VALUE] * 5 / 4); }

static void handle_fault(void) {
    fputs("the processor faulted\n", stderr);
    _exit(70);
}

void handle_reset(void) {
    CPACR |= 0xFu << 20; /* enables the FPU */
    TIMER[TIMER_RELOAD] = UINT32_MAX;
    TIMER[TIMER_CONTROL] = 1;
    initialise_monitor_handles();
    __libc_init_array();
    if (!freopen("stdin.bin", "rb", stdin) || !freopen("stdout.bin", "wb", stdout)) _exit(71);
    exit(main());
}

__attribute__((section(".vectors"), used)) static const struct {
    char *stack;
    void (*handlers[3])(void);
} vectors = {stack_top, {handle_reset, handle_fault, handle_fault}};
