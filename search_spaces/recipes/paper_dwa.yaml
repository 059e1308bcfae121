# "Seeing More with Less": its model with dynamic weight average.
label: DWA
paper: multi_task
architecture: mobilenetv3_small
tasks: [organ, anomaly]
loss: {weighting: dwa, temperature: 2, focal: {}}
galar:
  original_labels: true
  anomalies: [ulcer, polyp, active bleeding, blood, erythema, erosion, angiectasia]
sampling: paper
float_first: true
epochs: 10
batch: 64
learning_rate: 1e-3   # the paper tuned this and the weight decay, and gives neither: see `--tune`
weight_decay: 1e-2
