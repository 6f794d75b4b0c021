"""A model in the form that is served: bundles, deltas and ONNX."""
