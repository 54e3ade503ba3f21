"""Figures and the page, drawn from a finished analysis."""
