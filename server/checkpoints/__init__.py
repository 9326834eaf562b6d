"""Files, tensor readers, quantized formats and sharding. It hands ready tensors to models/."""
