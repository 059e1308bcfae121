trials:
- number: 0
  rates: {learning_rate: 0.002, weight_decay: 0.01}
  score: 0.4154435196319576
- number: 1
  rates: {learning_rate: 0.008311303692128173, weight_decay: 1.489348830585914e-05}
  score: 0.43866854358431495
