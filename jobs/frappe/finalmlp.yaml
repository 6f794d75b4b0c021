extends: base.yaml
run_dir: runs/frappe/finalmlp
model:
  name: finalmlp
  mlp: {widths: [400], dropout: 0.4}
  second_mlp: {widths: [100], batch_norm: true, dropout: 0.4}
  gate_widths: [400]
  gate_fields: [[user], [item]]
  fusion_heads: 5
