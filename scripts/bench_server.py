"""Measures what continuous batching gains: several clients' tokens a second in all, against one client's.

One server runs for the whole benchmark, and rounds of one client and of several alternate. Each request has a prompt
of its own, so none is in the prefix cache. The times are the clients', and include the prompts.
"""

import json
import re
import statistics
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice, product

import click

FORMS = ("Write a long story about {}.", "Explain the history of {} in detail.", "List many facts about {}.")
TOPICS = ("rivers", "chess", "bread", "Mars", "jazz", "glass", "wolves", "trains", "ink", "volcanoes", "tea", "maps")


def reply_length(url: str, prompt: str, tokens: int) -> int:
    body = json.dumps({"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens}).encode()
    with urllib.request.urlopen(f"{url}/chat/completions", body) as response:
        return json.load(response)["usage"]["completion_tokens"]


@click.command(help=__doc__)
@click.option("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", show_default=True)
@click.option("--expert-cache", default="100MB", show_default=True)
@click.option("--clients", default=4, show_default=True)
@click.option("--tokens", default=64, show_default=True, help="The length of each reply.")
@click.option("--rounds", default=5, show_default=True)
def main(model: str, expert_cache: str, clients: int, tokens: int, rounds: int) -> None:
    prompts = cycle(form.format(topic) for form, topic in product(FORMS, TOPICS))
    line = [sys.executable, "-m", "mlx_kimi", "server", "--port", "0", "--model", model, "--expert-cache", expert_cache]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(clients) as threads:
        assert server.stderr

        def tokens_per_second(num_clients: int) -> float:
            began = time.perf_counter()
            lengths = threads.map(lambda prompt: reply_length(url, prompt, tokens), islice(prompts, num_clients))
            return sum(lengths) / (time.perf_counter() - began)

        try:
            url = next(found[1] for text in server.stderr if (found := re.search(r"Serving at (\S+)", text)))
            tokens_per_second(1)  # to warm up
            ratios = []
            for _ in range(rounds):
                alone, together = tokens_per_second(1), tokens_per_second(clients)
                ratios.append(together / alone)
                print(f"1 client: {alone:.2f} tok/s. {clients} clients: {together:.2f} tok/s. Ratio: {ratios[-1]:.2f}")
            print(f"Median ratio: {statistics.median(ratios):.2f}")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
