"""The `ai-quant` command."""
