# The multi-task paper's limits, on a small NPU. It needs Vela: pip install ethos-u-vela
target: ethos_u55_128
max_params: 1M
max_macs: 64M
max_latency_ms: 500      # the capsule takes 2 frames a second
max_sram_kib: 512
max_flash_kib: 2048
