"""One recipe in, one quantized graph out."""
