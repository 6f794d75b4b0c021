# What `ctrdist demo` trains: DeepFM on synthetic rows, with its tables sharded over two workers.
run_dir: ctrdist-demo/run

data:
  train: ctrdist-demo/train
  test: ctrdist-demo/test
  split: {valid: 0.05}
  columns: [label, I1..I13, C1..C26]

features:
  counts: {kind: numeric, columns: I1..I13}
  ids: {columns: C1..C26, min_count: 5}

model:
  name: deepfm
  dim: 8
  mlp: {widths: [128, 64]}

train: {batch_size: 1024, epochs: 1}
tables: {lr: 0.03}
resources: {workers: 2, device: cpu}
