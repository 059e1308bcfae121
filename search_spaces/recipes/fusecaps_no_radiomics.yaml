# FuseCaps without its radiomics branch: the control that shows what the branch adds.
label: FuseCaps without radiomics
paper: fusecaps
fusecaps: {resolution: 224, blocks: 3, layers: 16, growth: 24, dropout: 0.2, embedding: 256, radiomics: false}
loss: {weighting: equal, focal: {}}
sampling: all
epochs: 100
batch: 64
optimiser: adam
learning_rate: 1e-3
weight_decay: 1e-6
cosine: false
augment: none
