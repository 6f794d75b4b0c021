# The job of this run, with the value of every key.
run_dir: /tmp/v5/run
task: binary
data:
  train:
  - /tmp/v5/new.csv
  valid: null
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
  slot:
    kind: categorical
    columns: null
    added: false
    dropped: false
    missing: null
    hash_size: 31
    hash_spelling: usual
    table: null
    dim: null
    train_only: false
  price:
    kind: numeric
    columns: null
    added: false
    dropped: false
    missing: null
    scale: standard
    buckets: null
    decimal: ','
    dim: null
    train_only: false
  at:
    kind: time
    columns: null
    added: false
    dropped: false
    missing: null
    zone: Europe/Berlin
    unit: null
    without_offset: null
    parts:
    - hour
    - weekday
    dim: null
    train_only: false
tasks: {}
model:
  name: deepfm
  head: null
  dim: 2
  init_std: 0.3
  init_from: null
  sequence: mean
  sequence_width: 32
  attention_heads: 2
  mlp:
    widths:
    - 3
    activation: relu
    batch_norm: false
    dropout: 0.0
  merge: sum
train:
  batch_size: 32
  epochs: 1
  seed: 0
  shuffle: true
  shuffle_rows: 262144
  precision: fp32
  compile: auto
  optimizer: adam
  lr: 0.001
  weight_decay: 0.0
  clip_norm: null
  max_skipped_share: 0.05
  warmup_steps: 0
  decay: none
  warm_start: null
  update_from: /tmp/v5/first
  accept: false
tables:
  optimizer: rowwise_adagrad
  lr: 0.01
  initial_sum: 1.0
  forget: 0.0
  l2: 0.0
  replicate_up_to: 0
  replicated_lr: null
  dtype: fp32
  sharding: auto
  pin: {}
validation:
  every_steps: null
  max_rows: null
  metric: null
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
  device: cpu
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
