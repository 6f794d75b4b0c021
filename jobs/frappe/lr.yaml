extends: base.yaml
run_dir: runs/frappe/lr
model: {name: lr}
train: {lr: 0.01}
tables: {l2: 0.000001}
