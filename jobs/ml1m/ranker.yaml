# MovieLens-1M (Harper and Konstan, 2015) from its three raw files: which films will a user like?
# See docs/logs.md.
run_dir: runs/ml1m/ranker

data:
  train: data/ml1m/events.csv
  label: rating
  positive: [4, 5]
  time: time
  join: {user: data/ml1m/users.csv, item: data/ml1m/items.csv}
  split: {last_of: user, valid: 5, test: 5}

features:
  ids: {columns: [user, item]}
  of_user: {columns: [age, gender, occupation]}
  year: {kind: numeric, buckets: ranked}
  genres: {kind: multi, pooling: mean}
  liked: {kind: sequence, target: item, max_length: 10, built: {by: user, where: rating}}
  liked_genres: {kind: sequence, target: genres, beside: liked}
  rated: {kind: sequence, target: item, max_length: 10, built: {by: user}}

train: {epochs: 4}
