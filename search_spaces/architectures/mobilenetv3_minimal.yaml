# MobileNetV3-Small in its minimalistic form: ReLU, 3x3 kernels and no squeeze-excite.
backbone: minimal
resolution: 224
stem_width: 16
stem_activation: relu
blocks:
  - {stage: 1, kernel: 3, width: 16, stride: 2, activation: relu}
  - {stage: 2, kernel: 3, expanded: 72, width: 24, stride: 2, activation: relu}
  - {stage: 2, kernel: 3, expanded: 88, width: 24, stride: 1, activation: relu, residual: true}
  - {stage: 3, kernel: 3, expanded: 96, width: 40, stride: 2, activation: relu}
  - {stage: 3, kernel: 3, expanded: 240, width: 40, stride: 1, activation: relu, residual: true}
  - {stage: 3, kernel: 3, expanded: 240, width: 40, stride: 1, activation: relu, residual: true}
  - {stage: 4, kernel: 3, expanded: 120, width: 48, stride: 1, activation: relu}
  - {stage: 4, kernel: 3, expanded: 144, width: 48, stride: 1, activation: relu, residual: true}
  - {stage: 5, kernel: 3, expanded: 288, width: 96, stride: 2, activation: relu}
  - {stage: 5, kernel: 3, expanded: 576, width: 96, stride: 1, activation: relu, residual: true}
  - {stage: 5, kernel: 3, expanded: 576, width: 96, stride: 1, activation: relu, residual: true}
last_width: 576
last_activation: relu
head: {kind: hidden, width: 1024, activation: relu}
