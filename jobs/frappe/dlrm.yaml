extends: base.yaml
run_dir: runs/frappe/dlrm
model: {name: dlrm}
