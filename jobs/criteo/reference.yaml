# The speed workload: DeepFM on the rows that `ctrdist synth data/synth --rows 3000000` writes.
run_dir: runs/reference

data:
  train: data/synth
  columns: [label, I1..I13, C1..C26]

features:
  counts: {kind: numeric, columns: I1..I13}
  ids:
    columns: C1..C26
    # The cardinalities of Criteo's Kaggle set, capped at a million.
    hash_size: [1460, 583, 1000000, 1000000, 305, 24, 12517, 633, 3, 93145, 5683, 1000000, 3194,
                27, 14992, 1000000, 10, 5652, 2173, 4, 1000000, 18, 15, 286181, 105, 142572]

model:
  name: deepfm
  dim: 16
  mlp: {widths: [400, 400, 400]}

train: {batch_size: 4096, epochs: 1, compile: true}
tables: {optimizer: rowwise_adagrad, lr: 0.01, initial_sum: 0}
