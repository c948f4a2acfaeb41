"""Converting, copying and verifying models. Start with `conversion.py`.

A container is a model folder in the format of WASTE, another engine for Kimi models. The trunk is all the weights but
the routed experts, and a quantized copy of it can be saved alone. A bank is one layer's experts. A mirror is a copy of
experts on another drive.
"""
