# A network small enough to pay for itself: it may use about the energy that capturing, compressing
# and sending one frame takes in a research capsule.
target: stm32u575_tflm
max_params: 64k
max_energy_uj: 1200
max_latency_ms: 500      # the capsule takes 2 frames a second
cost_axis: energy_uj
