"""The real server, with a test model: a prompt that holds [[TEXT]] is answered with TEXT, whose markers are real.

After a tool's result the script is the one in that result. Each layer takes a while if the prompt says "slowly", and
fails if it says "explode".
"""

import re
import time

import mlx_kimi
from mlx_kimi.cli import main
from mlx_kimi.engine import generation as reply
from mlx_kimi.experts import ExpertCache
from mlx_kimi.server import responding, worker

tokenizer, now = mlx_kimi.load_tokenizer("demo"), {"prompt": ""}
begin, choose, request = reply.Reply.__init__, reply.Reply._choose, ExpertCache.request


def beginning(self, model, prompt, *rest):
    begin(self, model, prompt, *rest)
    now["prompt"] = tokenizer.decode(prompt.ids)
    scripts = re.findall(r"\[\[(.*?)\]\]", now["prompt"], re.DOTALL)
    self.script = scripts and [*tokenizer.encode(scripts[-1], allow_special_tokens=True), min(tokenizer.eos_token_ids)]


def choosing(self):
    token, logprobs = choose(self)
    return self.script[len(self.context.ids) - self._size] if self.script else token, logprobs


def requesting(self, layer, routes, guess):
    if "explode" in now["prompt"]:
        raise ZeroDivisionError("a secret")
    time.sleep(("slowly" in now["prompt"]) * (2.0 if len(routes) > 1 else 0.1) / len(self.store.banks))
    request(self, layer, routes, guess)


reply.Reply.__init__, reply.Reply._choose, ExpertCache.request = beginning, choosing, requesting
responding.HEARTBEAT, worker.GRACE = 0.2, 0.1
main()
