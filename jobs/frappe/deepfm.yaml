extends: base.yaml
run_dir: runs/frappe/deepfm
model: {name: deepfm}
