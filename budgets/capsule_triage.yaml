# An NPU in a capsule that sends flagged frames and a sample of the others. It needs Vela: pip install ethos-u-vela
target: ethos_u55_128
capsule: triage_capsule
max_params: 1M
max_macs: 64M
max_latency_ms: 500      # the capsule takes 2 frames a second
max_sram_kib: 512
max_flash_kib: 2048
cost_axis: energy_uj
min_battery_hours: 16.7  # 40% less energy than sending every frame, which lasts 10 hours
min_lesion_sensitivity: 0.95
