"""pdecode inside other programs. Each module needs an extra, and only these import them."""
