# KuaiRand: clicks, and long views that follow a click. Days 1 to 11 train, and day 12 tests.
# The settings were chosen by training on days 1 to 10 and validating on day 11.
run_dir: runs/kuairand/esmm

data:
  train: ["data/kuairand/day_?.parquet", data/kuairand/day_10.parquet, data/kuairand/day_11.parquet]
  test: data/kuairand/day_12.parquet

tasks:
  click: {label: is_click}
  long_view: {after: click}

features:
  ids:
    columns: [user_id, activity, video_id, author_id, tags, upload_type, duration_ms, tab, hour]
  history: {kind: sequence, target: video_id, max_length: 30}

model: {name: mmoe, dim: 16, mlp: {widths: [128, 64]}, tower: {widths: [32]}}
train: {batch_size: 512, epochs: 1}
tables: {lr: 0.03, initial_sum: 0}
resources: {workers: 2}
