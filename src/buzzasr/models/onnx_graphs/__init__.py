"""The forward pass of each model family as an ONNX graph."""
