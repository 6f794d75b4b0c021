# KuaiRand's first day, to be updated with each later one: see docs/daily.md.
# The settings were chosen on day 11.
run_dir: runs/kuairand/day_1

data:
  train: data/kuairand/day_1.parquet
  label: is_click

features:
  ids:
    columns: [user_id, activity, video_id, author_id, tags, upload_type, duration_ms, tab, hour]

model: {name: dnn, dim: 16, mlp: {widths: [128, 64]}}
train: {batch_size: 512}
tables: {lr: 0.05, initial_sum: 1}
