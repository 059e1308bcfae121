backbone: small
resolution: 48
stem_width: 8
stem_activation: relu
blocks:
- {stage: 1, kernel: 3, width: 8, stride: 2, se: false, activation: relu, residual: false}
- {stage: 2, kernel: 3, expanded: 24, width: 8, stride: 2, se: false, activation: relu, residual: false}
- {stage: 3, kernel: 3, expanded: 16, width: 16, stride: 2, se: false, activation: relu, residual: false}
- {stage: 4, kernel: 3, expanded: 24, width: 16, stride: 1, se: false, activation: relu, residual: false}
- {stage: 5, kernel: 3, expanded: 48, width: 24, stride: 2, se: false, activation: relu, residual: false}
last_width: 96
last_activation: relu
head: {kind: linear, shared: true}
