/* QEMU loads every section at its address, and RAM starts as zeros, so the startup code copies nothing. */
MEMORY {
    CODE (rx) : ORIGIN = 0x00000000, LENGTH = 4M
    RAM (rw) : ORIGIN = 0x21000000, LENGTH = 16M
}
ENTRY(handle_reset)
SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > CODE
    .ARM.exidx : { *(.ARM.exidx*) } > CODE
    .init_array : { __init_array_start = .; KEEP(*(.init_array*)) __init_array_end = .; } > CODE
    .data : { *(.data*) } > RAM
    .bss : { *(.bss*) *(COMMON) } > RAM
    end = ALIGN(8);
    stack_top = ORIGIN(RAM) + LENGTH(RAM);
}
