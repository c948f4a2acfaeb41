"""The real server, with a test model: a prompt that holds [[TEXT]] is answered with TEXT, whose markers are real.

After a tool's result the script is the one in that result. Each layer takes a while if a prompt of its pass says
"slowly", and fails if one says "explode".
"""

import re
import time
from dataclasses import replace

import mlx.core as mx

from mlx_kimi.cli import main
from mlx_kimi.engine.engine import Engine
from mlx_kimi.experts import ExpertCache
from mlx_kimi.server import responding, worker

running = {"prompts": ""}
add_request, forward, request_experts = Engine.add, Engine._forward, ExpertCache.request


def add_with_script(engine, request):
    tokenizer = engine._tokenizer
    scripts = re.findall(r"\[\[(.*?)\]\](?!\])", tokenizer.decode(request.prompt.ids), re.DOTALL)
    if not scripts:
        return add_request(engine, request)
    script = [*tokenizer.encode(scripts[-1], allow_special_tokens=True), min(tokenizer.eos_token_ids)]

    def follow_script(tokens, logits):
        wanted = script[min(len(tokens) - len(request.prompt.ids), len(script) - 1)]
        return logits + 1000 * (mx.arange(logits.shape[1]) == wanted)

    return add_request(engine, replace(request, sampling=replace(request.sampling, logits_processors=[follow_script])))


def forward_noting_prompts(engine, scheduled):
    running["prompts"] = "".join(engine._tokenizer.decode(item.generation.request.prompt.ids) for item in scheduled)
    return forward(engine, scheduled)


def request_slowly(cache, layer, routes, guess):
    if "explode" in running["prompts"]:
        raise ZeroDivisionError("a secret")
    if "slowly" in running["prompts"]:
        time.sleep((2.0 if len(routes) > 8 else 0.1) / len(cache.store.banks))
    request_experts(cache, layer, routes, guess)


Engine.add, Engine._forward, ExpertCache.request = add_with_script, forward_noting_prompts, request_slowly
responding.HEARTBEAT_SECONDS, worker.GRACE_SECONDS = 0.2, 0.1
main()
