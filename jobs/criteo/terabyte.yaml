# DCNv2 on Criteo's 1 TB click logs: 4.4 billion rows in 24 files, day_0.gz to day_23.gz.
# Get them from https://ailab.criteo.com/download-criteo-1tb-click-logs-dataset/. As is usual, the
# first 23 days are for training and the last is held out. This recipe has not been run on that data.
run_dir: runs/criteo-terabyte

data:
  train: ["data/terabyte/day_?.gz", "data/terabyte/day_1?.gz", "data/terabyte/day_2[0-2].gz"]
  valid: data/terabyte/day_23.gz
  columns: [label, I1..I13, C1..C26]

features:
  counts: {kind: numeric, columns: I1..I13}
  ids:
    columns: C1..C26
    # Several times each column's number of values, so that few collide; at most 40 million.
    hash_size: [40000000, 400000, 200000, 100000, 200000, 100, 100000, 20000, 1000, 40000000,
                12000000, 2000000, 200, 30000, 100000, 2000, 100, 10000, 200, 40000000, 40000000,
                40000000, 3000000, 150000, 2000, 1000]

model:
  name: dcnv2
  dim: 64
  init_std: 0.001
  cross_rank: 512
  mlp: {widths: [1024, 1024, 512, 256]}

# train.lr and the warm-up follow the batch: here they are 0.004 and 1,000 steps.
train: {batch_size: 65536, epochs: 1, shuffle_rows: 16777216, decay: linear}
tables: {optimizer: rowwise_adagrad, lr: 0.02}
validation: {every_steps: 5000, max_rows: 10000000}
log: {every_steps: 100}
resources: {workers: [8, 16], device: cuda, cpus_per_worker: 2, readers_per_worker: 2}
