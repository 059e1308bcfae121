# MobileNetV3-Small and the networks inside it. Remove options to narrow the space, or add some to widen it:
# channels, blocks and squeeze-excite layers that the base lacks start from fresh weights.
base: mobilenetv3_small
resolution: [32, 48, 56, 64, 96, 128, 160, 224]   # those above the data's are dropped
stem: {width: [8, 16], activation: [relu, hswish]}
stages:   # `expansion` multiplies the base block's expansion ratio; the first stage has no expansion layer
  - {width: [8, 16], depth: 1, expansion: 1, kernel: 3, se: [false, true], activation: relu}
  - {width: [8, 16, 24], depth: [1, 2], expansion: [0.5, 0.75, 1], kernel: 3, se: false, activation: relu}
  - {width: [16, 24, 32, 40], depth: [1, 2, 3], expansion: [0.5, 0.75, 1], kernel: [3, 5], se: [false, true], activation: [relu, hswish]}
  - {width: [16, 32, 48], depth: [1, 2], expansion: [0.5, 0.75, 1], kernel: [3, 5], se: [false, true], activation: [relu, hswish]}
  - {width: [24, 48, 72, 96], depth: [1, 2, 3], expansion: [0.5, 0.75, 1], kernel: [3, 5], se: [false, true], activation: [relu, hswish]}
last: {width: [96, 192, 384, 576], activation: [relu, hswish]}
head:
  kind: [linear, projection, fusion, hidden]
  width: [64, 256, 1024]
  shared: [true, false]
