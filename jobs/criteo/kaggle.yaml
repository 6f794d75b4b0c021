# DeepFM on Criteo's Display Advertising Challenge set: 45,840,617 rows of 7 days, in `train.txt`.
# Get it from https://ailab.criteo.com/ressources/. Its `test.txt` has no labels, so the usual
# split is 8:1:1 at random. This recipe has not been run on that data.
run_dir: runs/criteo-kaggle

data:
  train: data/criteo-kaggle/train.txt
  columns: [label, I1..I13, C1..C26]
  split: {valid: 0.1, test: 0.1}

features:
  counts: {kind: numeric, columns: I1..I13, buckets: log_squared}
  ids: {columns: C1..C26, min_count: 10}

model:
  name: deepfm
  dim: 16
  init_std: 0.001
  mlp: {widths: [400, 400, 400]}

train: {batch_size: 4096, epochs: 1, shuffle_rows: 1048576, warmup_steps: 100, decay: linear}
tables: {optimizer: rowwise_adagrad, lr: 0.02}
validation: {every_steps: 2000, max_rows: 1000000}
