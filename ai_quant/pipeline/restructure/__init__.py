"""Replace ops that int8 would harm with others that compute the same."""
