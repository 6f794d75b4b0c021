run_dir: /srv/clicks/run
data:
  train:
  - /srv/clicks/new.csv
features:
  user:
    min_count: 2
    expire_after: 1
  item:
    hash_size: 23
  price:
    kind: numeric
  age:
    kind: numeric
    buckets:
    - 25.0
    - 40.0
  tags:
    kind: multi
    value_separator: ':'
    pooling: mean
  city:
    added: true
model:
  dim: 6
  init_std: 0.1
  mlp:
    widths:
    - 8
    - 4
train:
  batch_size: 32
  precision: fp32
  lr: 0.01
  update_from: /srv/clicks/first
tables:
  lr: 0.05
  initial_sum: 1.0
  forget: 0.01
  l2: 0.1
log:
  every_steps: 1
