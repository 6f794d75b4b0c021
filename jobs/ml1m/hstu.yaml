# MovieLens-1M (Harper and Konstan, 2015): which film does a user rate next? See docs/retrieval.md.
run_dir: runs/ml1m/hstu
task: retrieval
retrieval: {user: user, item: item}

data:
  train: data/ml1m/events.csv
  time: time
  split: {last_of: user, valid: 1, test: 1}

features:
  item: {}
  history: {kind: sequence, target: item, max_length: 200, built: {by: user}}

model: {name: hstu, attention_heads: 1}
train: {epochs: 18}
