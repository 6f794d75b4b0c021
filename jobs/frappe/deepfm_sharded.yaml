# DeepFM with every table sharded and fused, as tables too large to replicate would be.
extends: deepfm.yaml
run_dir: runs/frappe/deepfm_sharded
tables:
  {replicate_up_to: 0, optimizer: rowwise_adagrad, lr: 0.005, l2: 1, initial_sum: 0.01, forget: 0.05}
