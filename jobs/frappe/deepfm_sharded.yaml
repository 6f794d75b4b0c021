# DeepFM with every table sharded and fused, as tables too large to replicate would be.
extends: deepfm.yaml
run_dir: runs/frappe/deepfm_sharded
model: {dim: 32, init_std: 0.01, mlp: {widths: [512, 256], dropout: 0.3}}
# The model is good only once the rates have fallen, so nothing stops it early.
train: {batch_size: 2048, epochs: 20, decay: linear}
tables: {replicate_up_to: 0, optimizer: rowwise_adagrad, lr: 0.3, l2: 0, shrink: 4}
validation: {patience: null, plateau_factor: 1}
