"""Lets a model call a function. It takes a real model: python examples/tools.py /Volumes/SSD/Kimi-K3"""

import datetime
import sys

import mlx_kimi

TOOLS = [{"type": "function", "function": {"name": "today", "description": "Today's date", "parameters": {}}}]

model, tokenizer = mlx_kimi.load(sys.argv[1] if len(sys.argv) > 1 else "demo")
with model:
    chat = mlx_kimi.Chat(model, tokenizer, tools=TOOLS, thinking=False, max_tokens=256)
    reply = chat("What day is it?")
    while reply.tool_calls:
        reply = chat.send_results(*(datetime.date.today().isoformat() for _ in reply.tool_calls))
