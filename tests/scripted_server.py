"""The real server, with a test model: a prompt that holds [[TEXT]] is answered with TEXT, whose markers are real.

After a tool's result the script is the one in that result. Each layer takes a while if the prompt says "slowly", and
fails if it says "explode".
"""

import re
import time
from dataclasses import replace

import mlx.core as mx

import mlx_kimi
from mlx_kimi.cli import main
from mlx_kimi.engine.engine import Engine
from mlx_kimi.experts import ExpertCache
from mlx_kimi.server import responding, worker

tokenizer = mlx_kimi.load_tokenizer("demo")
running = {"prompt": ""}
add_request, request_experts = Engine.add, ExpertCache.request


def add_with_script(engine, request):
    running["prompt"] = tokenizer.decode(request.prompt.ids)
    scripts = re.findall(r"\[\[(.*?)\]\]", running["prompt"], re.DOTALL)
    if not scripts:
        return add_request(engine, request)
    script = [*tokenizer.encode(scripts[-1], allow_special_tokens=True), min(tokenizer.eos_token_ids)]

    def follow_script(tokens, logits):
        return logits + 1000 * (mx.arange(logits.shape[1]) == script[len(tokens) - len(request.prompt.ids)])

    return add_request(engine, replace(request, sampling=replace(request.sampling, logits_processors=[follow_script])))


def request_slowly(cache, layer, routes, guess):
    if "explode" in running["prompt"]:
        raise ZeroDivisionError("a secret")
    if "slowly" in running["prompt"]:
        time.sleep((2.0 if len(routes) > 1 else 0.1) / len(cache.store.banks))
    request_experts(cache, layer, routes, guess)


Engine.add, ExpertCache.request = add_with_script, request_slowly
responding.HEARTBEAT_SECONDS, worker.GRACE_SECONDS = 0.2, 0.1
main()
