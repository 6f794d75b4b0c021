# Ratings of MovieLens-100K (Harper and Konstan, 2015), joined with its users and films.
run_dir: runs/movielens
task: regression

data:
  train: data/movielens/ml100k.csv
  label: rating
  split: {valid: 0.1, test: 0.1}

features:
  ids: {columns: [user_id, item_id, age, gender, occupation, zip_code, year]}
  genres: {kind: multi, separator: "|", pooling: mean}

model:
  name: deepfm
  dim: 16
  mlp: {widths: [64], dropout: 0.2}

train: {batch_size: 1024, epochs: 50, lr: 0.003}
tables: {replicate_up_to: 10000, l2: 0.002}
validation: {patience: 5, plateau_patience: 3, plateau_factor: 0.1}
