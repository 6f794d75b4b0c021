# DeepFM with every table sharded and fused, as tables too large to replicate would be.
extends: deepfm.yaml
run_dir: runs/frappe/deepfm_sharded
model: {dim: 32, init_std: 0.01, mlp: {widths: [400, 200], dropout: 0.2}}
# The model is good only once the rates have fallen, so nothing stops it early.
train: {batch_size: 2048, epochs: 30, decay: linear}
tables: {replicate_up_to: 0, optimizer: rowwise_adagrad, lr: 0.3, l2: 0, shrink: 4.5}
validation: {patience: null, plateau_factor: 1}
