# A Cortex-M4 with 256 KiB of SRAM and 1 MiB of flash, shared with the rest of the firmware.
target: stm32l4r5_tflm
max_latency_ms: 500      # the capsule takes 2 frames a second
max_sram_kib: 256
max_flash_kib: 1024
# Examples: replace them with your firmware's figures.
reserved_sram_kib: 64    # camera rows, radio buffers and the stack
reserved_flash_kib: 128
reserved_ms: 50
