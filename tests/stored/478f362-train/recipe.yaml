label: ''
architecture:
  backbone: small
  resolution: 32
  stem_width: 8
  stem_activation: relu
  blocks:
  - {stage: 1, kernel: 3, width: 8, stride: 2, se: false, activation: relu, residual: false}
  last_width: 16
  last_activation: relu
  head: {kind: linear, shared: true}
tasks: []
sampling: search
float_first: false
steps: 30
batch: 32
learning_rate: 0.008311303692128173
weight_decay: 1.489348830585914e-05
optimiser: adamw
cosine: true
augment: true
loss:
  weighting: dwa
  temperature: 2.0
  focal: {anomaly: 2.0}
