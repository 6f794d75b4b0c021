# Train fm.yaml first.
extends: base.yaml
run_dir: runs/frappe/fnn
model: {name: fnn, init_from: runs/frappe/fm}
# The FM's vectors are large, so the tables take longer and larger steps than from a fresh start.
tables: {replicated_lr: 0.005, l2: 0.01}
validation: {patience: 4, plateau_patience: 2}
