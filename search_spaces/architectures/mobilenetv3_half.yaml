# MobileNetV3-Small at half its width.
backbone: half
resolution: 224
stem_width: 16
stem_activation: hswish
blocks:
  - {stage: 1, kernel: 3, width: 8, stride: 2, se: true, activation: relu}
  - {stage: 2, kernel: 3, expanded: 40, width: 16, stride: 2, se: false, activation: relu}
  - {stage: 2, kernel: 3, expanded: 56, width: 16, stride: 1, se: false, activation: relu, residual: true}
  - {stage: 3, kernel: 5, expanded: 64, width: 24, stride: 2, se: true, activation: hswish}
  - {stage: 3, kernel: 5, expanded: 144, width: 24, stride: 1, se: true, activation: hswish, residual: true}
  - {stage: 3, kernel: 5, expanded: 144, width: 24, stride: 1, se: true, activation: hswish, residual: true}
  - {stage: 4, kernel: 5, expanded: 72, width: 24, stride: 1, se: true, activation: hswish, residual: true}
  - {stage: 4, kernel: 5, expanded: 72, width: 24, stride: 1, se: true, activation: hswish, residual: true}
  - {stage: 5, kernel: 5, expanded: 144, width: 48, stride: 2, se: true, activation: hswish}
  - {stage: 5, kernel: 5, expanded: 288, width: 48, stride: 1, se: true, activation: hswish, residual: true}
  - {stage: 5, kernel: 5, expanded: 288, width: 48, stride: 1, se: true, activation: hswish, residual: true}
last_width: 288
last_activation: hswish
head: {kind: hidden, width: 1024}
