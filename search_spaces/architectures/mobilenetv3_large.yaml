# MobileNetV3-Large.
backbone: large
resolution: 224
stem_width: 16
stem_activation: hswish
blocks:
  - {stage: 1, kernel: 3, width: 16, stride: 1, se: false, activation: relu, residual: true}
  - {stage: 2, kernel: 3, expanded: 64, width: 24, stride: 2, se: false, activation: relu}
  - {stage: 2, kernel: 3, expanded: 72, width: 24, stride: 1, se: false, activation: relu, residual: true}
  - {stage: 3, kernel: 5, expanded: 72, width: 40, stride: 2, se: true, activation: relu}
  - {stage: 3, kernel: 5, expanded: 120, width: 40, stride: 1, se: true, activation: relu, residual: true}
  - {stage: 3, kernel: 5, expanded: 120, width: 40, stride: 1, se: true, activation: relu, residual: true}
  - {stage: 4, kernel: 3, expanded: 240, width: 80, stride: 2, se: false, activation: hswish}
  - {stage: 4, kernel: 3, expanded: 200, width: 80, stride: 1, se: false, activation: hswish, residual: true}
  - {stage: 4, kernel: 3, expanded: 184, width: 80, stride: 1, se: false, activation: hswish, residual: true}
  - {stage: 4, kernel: 3, expanded: 184, width: 80, stride: 1, se: false, activation: hswish, residual: true}
  - {stage: 5, kernel: 3, expanded: 480, width: 112, stride: 1, se: true, activation: hswish}
  - {stage: 5, kernel: 3, expanded: 672, width: 112, stride: 1, se: true, activation: hswish, residual: true}
  - {stage: 6, kernel: 5, expanded: 672, width: 160, stride: 2, se: true, activation: hswish}
  - {stage: 6, kernel: 5, expanded: 960, width: 160, stride: 1, se: true, activation: hswish, residual: true}
  - {stage: 6, kernel: 5, expanded: 960, width: 160, stride: 1, se: true, activation: hswish, residual: true}
last_width: 960
last_activation: hswish
head: {kind: hidden, width: 1280}
