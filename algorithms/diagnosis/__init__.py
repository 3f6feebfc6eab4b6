"""From findings to density, scores, descriptions and BI-RADS."""
