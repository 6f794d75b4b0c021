# Gowalla (Cho, Myers and Leskovec, 2011) in LightGCN's split. See docs/retrieval.md.
# It trains on train and valid together, as the published runs do. To tune it, add
#   data.train=data/gowalla/train.csv data.valid=data/gowalla/valid.csv
run_dir: runs/gowalla/two_tower
task: retrieval
retrieval: {user: user, item: item}

data:
  train: [data/gowalla/train.csv, data/gowalla/valid.csv]

features:
  ids: {columns: [user, item]}

model: {name: two_tower, dim: 192}
train: {epochs: 16}
tables: {shrink: 1.2}
validation: {metric: recall@20}
