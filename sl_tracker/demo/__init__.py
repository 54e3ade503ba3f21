"""A small ladder of real models, for a first look at the product."""
