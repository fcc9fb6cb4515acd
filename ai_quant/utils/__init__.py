"""The helper modules that scripts written for litert-quantizer import."""
