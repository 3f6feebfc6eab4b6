"""Training of the networks that detect masses and calcification clusters."""
