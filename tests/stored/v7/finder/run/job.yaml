# The job of this run, with the value of every key.
run_dir: /srv/clicks/finder/run
task: retrieval
retrieval:
  user: user
  item: item
  item_features:
  - genre
  in_batch: 8
  sampled: 8
data:
  train:
  - /srv/clicks/finder/day.csv
  valid: null
  test: null
  split:
    valid: 0.0
    test: 0.0
    seed: 0
    column: null
    valid_from: null
    test_from: null
    last_of: null
  join:
    item:
    - /srv/clicks/finder/items.csv
  time: time
  group: null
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
  genre:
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
  history:
    kind: sequence
    columns: null
    added: false
    dropped: false
    missing: null
    separator: '|'
    max_length: 4
    printed_lists: true
    target: item
    beside: null
    built:
      by: user
      where: null
tasks: {}
model:
  name: hstu
  head: null
  dim: 8
  init_std: 0.01
  init_from: null
  sequence: mean
  sequence_width: 32
  attention_heads: 2
  layers: 1
  dropout: 0.0
  temperature: 0.07
train:
  batch_size: 32
  epochs: 1
  loss: pointwise
  seed: 0
  shuffle: true
  shuffle_rows: 1048576
  precision: fp32
  compile: auto
  optimizer: adam
  lr: 0.003
  weight_decay: 0.0
  clip_norm: null
  max_skipped_share: 0.05
  warmup_steps: 0
  decay: linear
  warm_start: null
  update_from: /srv/clicks/finder/first
  accept: true
tables:
  optimizer: rowwise_adagrad
  lr: 0.03
  initial_sum: 1.0
  forget: 0.0
  l2: 0.0
  shrink: 0.0
  replicate_up_to: 0
  replicated_lr: null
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
  every_steps: 1
  histograms: false
  trace_steps: null
  mlflow: null
resources:
  workers: 1
  device: auto
  cpus_per_worker: 1
  readers_per_worker: 1
  address: null
  max_restarts: 10
  resize_seconds: 60.0
  timeout_seconds: 900.0
  interface: null
  env: {}
tune: null
legacy: []
