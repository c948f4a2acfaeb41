"""Reply parsers, which split a stream of generated tokens into reasoning, answer text and tool calls.

Markers are recognized by token id, so a marker's name that the model spells out in ordinary tokens is just text. A
reply may skip a marker or stop anywhere. Text that then has no proper place goes into the answer, so none is lost.
"""
