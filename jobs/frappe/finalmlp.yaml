extends: base.yaml
run_dir: runs/frappe/finalmlp
model: {name: finalmlp}
