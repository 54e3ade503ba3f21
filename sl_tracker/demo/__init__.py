"""A small study of real models, for a first look at the product."""
