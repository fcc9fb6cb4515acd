"""All that only language models need: text, the batched form, its fit and its measures."""
