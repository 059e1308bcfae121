# research_capsule with a triage policy, which trades coverage for energy. docs/battery.md explains the keys.
# The energy figures are the same: Bause, Werner and Bringmann, "CapsuleMotion", Table II.
capture_uj: 311.6
transmit_uj: 585.5
idle_mw: 0.43
battery_j: 80
seconds_per_frame: 0.5
study_hours: 8

# Capturing a frame takes a third of the energy, so a large saving needs a frame interval above 1.
strides: [1, 2, 3, 4, 6, 8]

# Every flagged frame is sent, from any organ. In the small intestine, so is one normal frame in 16.
inside: {send_interval: 16}
alert:
  rate_factor: 2
  frames: [1, 2, 4, 8, 16]
  max_energy_share: 0.05
