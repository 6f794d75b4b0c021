run_dir: runs/beauty/next_item
task: retrieval
retrieval: {user: user, item: item}
data:
  train: data/beauty/events.csv
  time: time
  split: {last_of: user, valid: 1, test: 1}
features:
  item: {}
  history: {kind: sequence, target: item, max_length: 50, built: {by: user}}
model: {name: sasrec}
