"""Make samples for a model that comes without any, by the kind of each input."""
