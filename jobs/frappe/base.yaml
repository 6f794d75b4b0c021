# What the Frappe recipes share. The data is BARS's Frappe_x1: see docs/models.md.
data:
  train: data/frappe/train.csv
  valid: data/frappe/valid.csv
  test: data/frappe/test.csv

features:
  context:
    columns: [user, item, daytime, weekday, isweekend, homework, cost, weather, country, city]

model:
  dim: 10
  init_std: 0.0001
  mlp: {widths: [400, 400, 400], batch_norm: true, dropout: 0.2}

train: {batch_size: 4096, epochs: 100, lr: 0.001}
# The tables are small, so each worker has a copy, and Adam trains it with L2 on every row.
tables: {replicate_up_to: 10000, l2: 0.05}
validation: {patience: 3, plateau_factor: 0.1}
resources: {workers: 2}
