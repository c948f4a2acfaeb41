"""Tests on Granite, a small MoE with real trained weights. They download 2.7 GB, and mlx-lm takes 6 GB of memory."""

import json

import granite_rounding
import mlx.core as mx
import mlx_lm
import pytest
from support import GRANITE, ON_A_MAC, ROOT, command

import mlx_kimi
from mlx_kimi import kernels

pytestmark = pytest.mark.slow
PROMPTS = ["The capital of France is", "def fibonacci(n):"]


@pytest.fixture(scope="module")
def mlx_lm_tokens():
    """The tokens that mlx-lm generates in float32, by prompt."""
    model, tokenizer = mlx_lm.load(GRANITE)
    model.set_dtype(mx.float32)
    return {
        prompt: [step.token for step in mlx_lm.stream_generate(model, tokenizer, prompt, max_tokens=12)]
        for prompt in PROMPTS
    }


@pytest.mark.parametrize("prompt", PROMPTS)
def test_mlx_lms_tokens_in_a_fifth_of_its_memory(prompt, mlx_lm_tokens):
    flags = "--budget 1.2GB --trunk-bits stored --dtype float32 --ignore-chat-template --max-tokens 12 --json"
    result = json.loads(command("generate", "--model", GRANITE, "--prompt", prompt, *flags.split()).stdout)
    assert result["tokens"] == mlx_lm_tokens[prompt]
    assert result["peak_memory_bytes"] <= 1.2e9


@pytest.mark.parametrize("prompt", PROMPTS)
def test_mlx_lms_tokens_on_metal(prompt, mlx_lm_tokens, metal, load):
    model, tokenizer = load(GRANITE, trunk_bits="stored", dtype="float32", backend="metal", expert_cache="600MB")
    assert [step.token for step in mlx_kimi.stream_generate(model, tokenizer, prompt, max_tokens=12)] == mlx_lm_tokens[
        prompt
    ]
    assert model.kernels.fast.keys() == kernels.metal_kernels().fast.keys()  # nothing fell back


@pytest.mark.skipif(ON_A_MAC, reason="it runs the rest of the model on the C kernels")
def test_the_rounding_that_auto_allows_on_metal():
    assert 0 < granite_rounding.divergences(GRANITE, (ROOT / "docs/architecture.md").read_text(), 512).mean() < 0.002


def test_chat_ids_are_those_of_transformers():
    messages = [{"role": "user", "content": "What is a river? 你好"}]
    wanted = mlx_lm.utils.load_tokenizer(GRANITE).apply_chat_template(messages, add_generation_prompt=True)
    assert mlx_kimi.load_tokenizer(GRANITE).apply_chat_template(messages) == wanted


def test_the_readmes_budget_fits_a_mac_too():
    assert mlx_kimi.plan(GRANITE, mac="M1", budget="1.2GB", trunk_bits="stored").fits


def test_ngram_drafts_read_less():
    sentence = "The river runs past the old mill and down to the sea. "
    flags = "--expert-cache 100MB --dtype float32 --ignore-chat-template --max-tokens 32 --json --draft"
    plain, drafted = (
        json.loads(command("generate", "--model", GRANITE, "-p", sentence * 2 + "The", *flags.split(), draft).stdout)
        for draft in ("off", "ngram")
    )
    assert drafted["tokens"] == plain["tokens"]
    assert drafted["experts"]["bytes_read"] < 0.8 * plain["experts"]["bytes_read"]
