"""Lets a model call a Python function. The default demo model never calls one, so give a real model's folder.

python examples/tools.py /Volumes/SSD/Kimi-K3
"""

import datetime
import sys

import mlx_kimi

TOOLS = [{"type": "function", "function": {"name": "today", "description": "Today's date", "parameters": {}}}]

model, tokenizer = mlx_kimi.load(sys.argv[1] if len(sys.argv) > 1 else "demo")
with model:
    chat = mlx_kimi.Chat(model, tokenizer, tools=TOOLS, thinking=False, max_tokens=256)
    reply = chat("What day is it?")
    while reply.tool_calls:
        results = [datetime.date.today().isoformat() for _ in reply.tool_calls]  # one result for each call
        reply = chat.send_results(*results)
