extends: base.yaml
run_dir: runs/frappe/pnn
model: {name: pnn}
