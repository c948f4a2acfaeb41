"""Streams a reply, then prints how many experts were found in the cache and how many were read from the SSD.

python examples/stream.py [MODEL] [QUESTION]
"""

import sys

import mlx_kimi

name = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"
question = sys.argv[2] if len(sys.argv) > 2 else "What is a river?"
messages = [{"role": "user", "content": question}]

model, tokenizer = mlx_kimi.load(name)
with model:
    print(model.plan.summary())
    for step in mlx_kimi.stream_generate(model, tokenizer, messages, max_tokens=40, thinking=False):
        print(step.text, end="", flush=True)
    print(f"\n{model.stats}")
