run_dir: runs/gowalla/two_tower
task: retrieval
retrieval: {user: user, item: item}
data:
  train: data/gowalla/train.csv
  valid: data/gowalla/valid.csv
features:
  ids: {columns: [user, item]}
validation: {metric: recall@20}
