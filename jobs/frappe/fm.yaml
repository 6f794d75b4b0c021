extends: base.yaml
run_dir: runs/frappe/fm
model: {name: fm, init_std: 0.01}
train: {lr: 0.003}
tables: {l2: 0.00001}
