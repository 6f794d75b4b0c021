# Amazon Beauty (McAuley et al., 2015): which product does a user review next? See docs/retrieval.md.
run_dir: runs/beauty/next_item
task: retrieval
retrieval: {user: user, item: item}

data:
  train: data/beauty/events.csv
  time: time
  join: {item: data/beauty/items.csv}
  split: {last_of: user, valid: 1, test: 1}

features:
  ids: {columns: [item, category]}
  attributes: {kind: multi, pooling: mean}
  history: {kind: sequence, target: item, max_length: 50, built: {by: user}}
  categories: {kind: sequence, target: category, beside: history}

model: {name: sasrec, dropout: 0.4}
train: {epochs: 15}
