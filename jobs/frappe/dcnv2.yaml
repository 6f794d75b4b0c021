extends: base.yaml
run_dir: runs/frappe/dcnv2
model: {name: dcnv2}
