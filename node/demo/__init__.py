"""The demonstration: a synthetic exam, an embedded archive, and a real node between them."""
