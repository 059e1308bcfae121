# MobileNetV3-Large and the networks inside it. The keys are those of mobilenetv3_small.yaml.
base: mobilenetv3_large
resolution: [32, 48, 56, 64, 96, 128, 160, 224]
stem: {width: [8, 16], activation: [relu, hswish]}
stages:
  - {width: [8, 16], depth: 1, expansion: 1, kernel: 3, se: false, activation: relu}
  - {width: [8, 16, 24], depth: [1, 2], expansion: [0.5, 0.75, 1], kernel: 3, se: false, activation: relu}
  - {width: [16, 24, 32, 40], depth: [1, 2, 3], expansion: [0.5, 0.75, 1], kernel: [3, 5], se: [false, true], activation: relu}
  - {width: [24, 40, 56, 80], depth: [1, 2, 3, 4], expansion: [0.5, 0.75, 1], kernel: 3, se: false, activation: [relu, hswish]}
  - {width: [32, 56, 80, 112], depth: [1, 2], expansion: [0.5, 0.75, 1], kernel: 3, se: [false, true], activation: [relu, hswish]}
  - {width: [40, 80, 120, 160], depth: [1, 2, 3], expansion: [0.5, 0.75, 1], kernel: [3, 5], se: [false, true], activation: [relu, hswish]}
last: {width: [160, 320, 640, 960], activation: [relu, hswish]}
head:
  kind: [linear, projection, fusion, hidden]
  width: [64, 256, 1280]
  shared: [true, false]
