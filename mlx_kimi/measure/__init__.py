"""Measuring a model (`bench`) and a machine (`doctor`)."""
