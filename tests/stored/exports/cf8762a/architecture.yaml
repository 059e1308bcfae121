backbone: minimal
resolution: 32
stem_width: 8
stem_activation: relu
stem_stride: 3
blocks:
- {stage: 1, kernel: 3, width: 8, stride: 2, se: false, activation: relu, residual: false}
- {stage: 2, kernel: 3, expanded: 24, width: 16, stride: 2, se: false, activation: relu, residual: false}
- {stage: 3, kernel: 3, expanded: 32, width: 16, stride: 2, se: false, activation: relu, residual: false}
- {stage: 4, kernel: 3, expanded: 24, width: 16, stride: 2, se: false, activation: relu, residual: false}
- {stage: 5, kernel: 3, expanded: 48, width: 24, stride: 2, se: false, activation: relu, residual: false}
last_width: 96
last_activation: relu
head: {kind: linear, shared: true}
