# The minimalistic MobileNetV3-Small and the networks inside it: it was pretrained with the layers that a
# microcontroller runs best. Remove options to narrow the space, or add some to widen it: channels, blocks and
# squeeze-excite layers that the base lacks start from fresh weights.
base: mobilenetv3_minimal
resolution: [32, 48, 64, 80, 96, 128, 160, 192]   # those above the data's are dropped
stem: {width: [8, 12, 16], activation: relu, stride: [2, 3]}   # a longer stride shrinks the image sooner
stages:   # `expansion` multiplies the base block's expansion ratio; the first stage has no expansion layer
  - {width: [8, 16], depth: 1, expansion: 1, kernel: 3, se: false, activation: relu}
  - {width: [16, 24], depth: [1, 2], expansion: [0.25, 0.35, 0.5, 0.7, 1], kernel: 3, se: false, activation: relu}
  - {width: [24, 40], depth: [1, 2, 3], expansion: [0.25, 0.35, 0.5, 0.7, 1], kernel: 3, se: false, activation: relu}
  - {width: [24, 48], depth: [1, 2], expansion: [0.25, 0.35, 0.5, 0.7, 1], kernel: 3, se: false, activation: relu}
  - {width: [24, 48, 96], depth: [1, 2, 3], expansion: [0.25, 0.35, 0.5, 0.7, 1], kernel: 3, se: false, activation: relu}
last: {width: [96, 192, 576], activation: relu}
head:
  kind: [linear, projection]
  width: [64, 256]
  shared: [true, false]
