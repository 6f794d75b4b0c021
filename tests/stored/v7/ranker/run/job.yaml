# The job of this run, with the value of every key.
run_dir: /srv/clicks/ranker/run
task: binary
retrieval: null
data:
  train:
  - /srv/clicks/ranker/day.csv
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
    user:
    - /srv/clicks/ranker/user.csv
    item:
    - /srv/clicks/ranker/item.csv
    shop:
    - /srv/clicks/ranker/shop.csv
  time: time
  group: request
  format: auto
  encoding: null
  delimiter: null
  header: null
  quoting: null
  columns: null
  missing: []
  label: click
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
  age:
    kind: numeric
    columns: null
    added: false
    dropped: false
    missing: null
    scale: log
    buckets: null
    decimal: null
    dim: null
    train_only: false
  category:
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
  tags:
    kind: multi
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
    separator: '|'
    value_separator: null
    values: null
    pooling: sum
    max_length: null
    id_range: null
    printed_lists: true
    sort_ids: false
  stock:
    kind: numeric
    columns: null
    added: false
    dropped: false
    missing: null
    scale: log
    buckets: null
    decimal: null
    dim: null
    train_only: false
  history:
    kind: sequence
    columns: null
    added: false
    dropped: false
    missing: null
    separator: '|'
    max_length: 3
    printed_lists: true
    target: item
    beside: null
    built:
      by: user
      where: click
  categories:
    kind: sequence
    columns: null
    added: false
    dropped: false
    missing: null
    separator: '|'
    printed_lists: true
    target: category
    beside: history
    built: null
tasks: {}
model:
  name: deepfm
  head: null
  dim: 4
  init_std: 0.1
  init_from: null
  sequence: mean
  sequence_width: 32
  attention_heads: 2
  mlp:
    widths:
    - 8
    activation: relu
    batch_norm: false
    dropout: 0.0
  merge: sum
train:
  batch_size: 64
  epochs: 1
  loss: softmax
  seed: 0
  shuffle: true
  shuffle_rows: 262144
  precision: fp32
  compile: auto
  optimizer: adam
  lr: 0.01
  weight_decay: 0.0
  clip_norm: null
  max_skipped_share: 0.05
  warmup_steps: 0
  decay: none
  warm_start: null
  update_from: /srv/clicks/ranker/first
  accept: true
tables:
  optimizer: rowwise_adagrad
  lr: 0.05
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
  every_steps: 20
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
