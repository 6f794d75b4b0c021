extends: base.yaml
run_dir: runs/frappe/wide_deep
model: {name: wide_deep}
