"""Runs an ONNX model before and after rewriting, on the same inputs."""
