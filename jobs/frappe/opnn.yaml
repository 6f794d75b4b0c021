extends: base.yaml
run_dir: runs/frappe/opnn
model: {name: opnn}
