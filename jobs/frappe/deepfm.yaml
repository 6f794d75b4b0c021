extends: base.yaml
run_dir: runs/frappe/deepfm
model: {name: deepfm}
tables: {l2: 0.1}
