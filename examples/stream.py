"""Streams a reply, then says where its experts came from.

python examples/stream.py [MODEL] [QUESTION]
"""

import sys

import mlx_kimi

name = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"
messages = [{"role": "user", "content": sys.argv[2] if len(sys.argv) > 2 else "What is a river?"}]

model, tokenizer = mlx_kimi.load(name)
with model:
    print(model.plan.summary())
    for step in mlx_kimi.stream_generate(model, tokenizer, messages, max_tokens=40, thinking=False):
        print(step.text, end="", flush=True)
    print(f"\n{model.stats}")
