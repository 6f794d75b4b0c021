# An example for `ctrdist tune`: a small DeepFM whose rate and penalty are poor on purpose.
extends: deepfm.yaml
run_dir: runs/frappe/search
model: {mlp: {widths: [128, 128]}}
train: {epochs: 6, lr: 0.00003}
tables: {l2: 1}
resources: {workers: 2}

tune:
  trials: 8
  grace: 2
  space:
    train.lr: {log_uniform: [0.0003, 0.01]}
    tables.l2: {log_uniform: [0.0001, 0.1]}
    model.mlp.dropout: {choice: [0, 0.1, 0.2]}
