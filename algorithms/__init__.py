"""Arrays and millimetres in, findings out."""
