# DeepFM on about 100,000 rows of Criteo's log. Every table is sharded, with a fused optimizer.
run_dir: runs/criteo-sample

data:
  train: data/criteo/train.tsv.gz
  valid: data/criteo/valid.tsv
  test: data/criteo/test.tsv
  columns: [label, I1..I13, C1..C26]

features:
  counts: {kind: numeric, columns: I1..I13, buckets: log_squared}
  ids: {columns: C1..C26, min_count: 10}

model:
  name: deepfm
  dim: 16
  init_std: 0.0001
  mlp: {widths: [400, 400, 400], dropout: 0.2}

train: {batch_size: 1024, epochs: 2, lr: 0.001, decay: linear}
tables: {optimizer: rowwise_adagrad, lr: 0.01}
