# What the Amazon Beauty recipes share: is this the item that the user reviews next?
data:
  train: data/beauty/train.csv
  valid: data/beauty/valid.csv
  test: data/beauty/test.csv

features:
  item: {}
  category: {}
  history: {kind: sequence, target: item, max_length: 50}
  history_categories: {kind: sequence, target: category, beside: history}

model: {name: ipnn, dim: 32, mlp: {widths: [128, 64]}}
train: {batch_size: 512, epochs: 1, lr: 0.003}
tables: {lr: 0.05, initial_sum: 0}
resources: {workers: 2}
