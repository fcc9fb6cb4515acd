"""The only code that touches LiteRT's interpreter."""
