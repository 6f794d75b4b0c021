# Train fm.yaml first.
extends: base.yaml
run_dir: runs/frappe/fnn
model: {name: fnn, init_from: runs/frappe/fm}
