# A research capsule at 320 px and 2 frames a second: Bause, Werner and Bringmann, "CapsuleMotion", Table II.
capture_uj: 311.6
transmit_uj: 585.5       # the middle of its ranges: 222 to 405 to compress, and 69 to 475 to send
idle_mw: 0.43
battery_j: 80            # assumed: 10 hours of sending every frame; commercial capsules last 8 to 12
study_hours: 8           # the battery must last this long

# Each image counts as one frame period, and a video is sampled at this period.
seconds_per_frame: 0.5
device_seconds_per_frame: {}   # by the data's `device` column, such as {pillcam: 2.5}

# The network runs on every k-th frame. With any task besides organs, k is the least that meets the budget.
strides: [1, 2, 4, 8, 16, 32]
send_alarms: true        # a frame that raises an anomaly alarm is sent from any organ

# Each state may set its own capture_uj and transmit_uj, such as for a lower resolution.
# `send_interval: N` makes a state send only flagged frames and every N-th other one; see triage_capsule.yaml.
before: {send: false}    # before and after the small intestine, the camera takes only every k-th frame
inside: {}
after: {send: false}
alert:                   # after an alarm: the longest of `frames` that adds at most this share to the energy
  rate_factor: 2
  frames: [2, 4, 8, 16]
  max_energy_share: 0.05
