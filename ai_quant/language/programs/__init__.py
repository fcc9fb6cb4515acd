"""Programs that call several signatures: the greedy loop of an encoder-decoder, and the functions of users."""
