# The job of this run, with the value of every key.
run_dir: /tmp/v6/run
task: binary
data:
  train:
  - /tmp/v6/train.csv
  valid:
  - /tmp/v6/valid.csv
  test: null
  split:
    valid: 0.0
    test: 0.0
    seed: 0
    column: null
    valid_from: null
    test_from: null
  format: auto
  encoding: null
  delimiter: null
  header: null
  quoting: null
  columns: null
  missing: []
  label: label
  positive: null
  negative: null
  weight: null
  keep_negatives: 1.0
  max_bad_share: 0.0
  prepared_dir: null
features:
  user:
    kind: categorical
    columns: null
    added: false
    dropped: false
    missing: null
    min_count: 1
    expire_after: null
    hash_size: null
    table: null
    dim: null
    train_only: false
  item:
    kind: categorical
    columns: null
    added: false
    dropped: false
    missing: null
    min_count: 1
    expire_after: null
    hash_size: null
    table: null
    dim: null
    train_only: false
  price:
    kind: numeric
    columns: null
    added: false
    dropped: false
    missing: null
    buckets: ranked
    decimal: null
    dim: null
    train_only: false
tasks: {}
model:
  name: nfm
  head: null
  dim: 4
  init_std: 0.01
  init_from: null
  sequence: mean
  sequence_width: 32
  attention_heads: 2
  mlp:
    widths:
    - 4
    activation: relu
    batch_norm: false
    dropout: 0.0
  normalised_mlp: false
train:
  batch_size: 32
  epochs: 1
  seed: 0
  shuffle: true
  shuffle_rows: 262144
  precision: auto
  compile: auto
  optimizer: adam
  lr: 0.001
  weight_decay: 0.0001
  clip_norm: null
  max_skipped_share: 0.05
  warmup_steps: 0
  decay: cycles
  warm_start: null
  update_from: null
  accept: false
tables:
  optimizer: rowwise_adagrad
  lr: 0.3
  initial_sum: 1.0
  forget: 0.0
  l2: 0.0
  shrink: 4.0
  replicate_up_to: 0
  replicated_lr: 0.003
  dtype: fp32
  sharding: auto
  pin: {}
validation:
  every_steps: null
  max_rows: null
  metric: null
  tasks: all
  patience: null
  plateau_factor: 1.0
  plateau_patience: 1
checkpoint:
  every_steps: null
  every_seconds: 600.0
  keep: 2
  same_files: false
log:
  every_steps: 20
  histograms: false
  trace_steps: null
  mlflow: null
resources:
  workers: 1
  device: auto
  cpus_per_worker: null
  readers_per_worker: 1
  address: null
  max_restarts: 10
  resize_seconds: 60.0
  timeout_seconds: 900.0
  interface: null
  env: {}
tune: null
legacy: []
