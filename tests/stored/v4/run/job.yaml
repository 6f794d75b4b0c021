# The job of this run, with the value of every key.
run_dir: /srv/clicks/run
task: binary
data:
  train:
  - /srv/clicks/new.csv
  valid: null
  test: null
  split:
    valid: 0.1
    test: 0.0
    seed: 0
    column: null
    valid_from: null
    test_from: null
  format: auto
  delimiter: null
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
    missing: null
    min_count: 2
    expire_after: 1
    hash_size: null
    table: null
    dim: null
    train_only: false
    added: false
    dropped: false
  item:
    kind: categorical
    columns: null
    missing: null
    hash_size: 23
    table: null
    dim: null
    train_only: false
    added: false
    dropped: false
  price:
    kind: numeric
    columns: null
    missing: null
    scale: log
    buckets: null
    dim: null
    train_only: false
    added: false
    dropped: false
  age:
    kind: numeric
    columns: null
    missing: null
    buckets:
    - 25.0
    - 40.0
    dim: null
    train_only: false
    added: false
    dropped: true
  tags:
    kind: multi
    columns: null
    missing: null
    min_count: 1
    expire_after: null
    hash_size: null
    table: null
    separator: '|'
    value_separator: ':'
    pooling: mean
    max_length: null
    id_range: null
    printed_lists: true
    sort_ids: false
    dim: null
    train_only: false
    added: false
    dropped: false
  pair:
    kind: cross
    columns:
    - user
    - item
    hash_size: 40
    train_only: false
    added: false
    dropped: false
  city:
    kind: categorical
    columns: null
    missing: null
    min_count: 1
    expire_after: null
    hash_size: null
    table: null
    dim: null
    train_only: false
    added: true
    dropped: false
tasks:
  label:
    label: null
    kind: binary
    weight: 1.0
    after: null
    positive: null
    negative: null
  seconds:
    label: null
    kind: regression
    weight: 1.0
    after: null
    positive: null
    negative: null
model:
  name: shared_bottom
  head: null
  options: {}
  dim: 6
  init_std: 0.1
  init_from: null
  mlp:
    widths:
    - 8
    - 4
    activation: relu
    batch_norm: false
    dropout: 0.0
  sequence: mean
  sequence_width: 32
  merge: sum
  inner: pairwise
  outer: sum_pooled
  cross_layers: 3
  cross_rank: null
  structure: parallel
  bottom_widths:
  - 512
  - 256
  second_mlp: null
  gate_widths:
  - 64
  gate_fields:
  - []
  - []
  fusion_heads: 1
  attention_heads: 2
  attention_layers: 3
  attention_width: 16
  cin_widths:
  - 32
  - 32
  mask_blocks: 3
  mask_norm: true
  mask_width: 64
  experts: 4
  task_experts: 1
  expert_layers: 2
  tower:
    widths:
    - 4
    activation: relu
    batch_norm: false
    dropout: 0.0
train:
  batch_size: 32
  epochs: 1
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
  update_from: /srv/clicks/second
  accept: false
tables:
  optimizer: rowwise_adagrad
  lr: 0.05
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
