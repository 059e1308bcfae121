# To repeat this run: nas search --config config.yaml
budget: capsule_1M
seed: 0
steps: 1700
folds: 1
weights: imagenet
sampler: ehvi
workers: 2
cpu: true
space: mobilenetv3_minimal
trials: 48
teacher: none
