extends: base.yaml
run_dir: runs/frappe/dnn
model: {name: dnn}
