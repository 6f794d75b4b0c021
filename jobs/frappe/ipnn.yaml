extends: base.yaml
run_dir: runs/frappe/ipnn
model: {name: ipnn}
