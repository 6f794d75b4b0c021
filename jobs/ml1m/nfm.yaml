# MovieLens-1M (Harper and Konstan, 2015) as clicks: is the rating above 3? See docs/models.md.
run_dir: runs/ml1m/nfm

data:
  train: data/ml1m/train.csv
  valid: data/ml1m/valid.csv
  test: data/ml1m/test.csv

features:
  ids: {columns: [user, item, age, gender, occupation]}
  year: {kind: numeric, buckets: ranked}
  genres: {kind: multi, pooling: mean}

model:
  name: nfm
  dim: 32
  mlp: {widths: [256], activation: silu, dropout: 0.5}

# One fall of the rates, in place of the default's cycles. Adagrad's sums last about an epoch.
train: {batch_size: 1024, epochs: 7, decay: cosine, lr: 0.0005, weight_decay: 0.0001}
tables: {lr: 0.5, shrink: 3, forget: 0.0017}
