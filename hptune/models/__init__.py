"""Loading, heads and probes, LoRA and ONNX: what knows no study."""
