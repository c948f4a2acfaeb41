"""mlx-lm's recipes, arguments and flags, with only the import changed."""

import importlib
import inspect
import re

import mlx.core as mx
import pytest
from hosted_models import write
from mlx_lm.models.cache import make_prompt_cache
from support import ROOT, invoke, refusal, reported, scripted

import mlx_kimi
from mlx_kimi import batch_generate, generate, stream_generate
from mlx_kimi.cli import main
from mlx_kimi.utils.mlx_lm_options import IGNORED, REFUSED

QUESTION = [{"role": "user", "content": "What is a river?"}]


@pytest.fixture(params=["kimi", "hosted"])
def tokenizer(request, tiny, tmp_path):
    return mlx_kimi.load_tokenizer(tiny("k3") if request.param == "kimi" else write(tmp_path, "qwen3_moe"))


@pytest.mark.parametrize("tokenize", [True, False])
@pytest.mark.parametrize("options", [{}, {"enable_thinking": False}])
def test_the_standard_recipe_gives_what_the_messages_give(tokenize, options, load):
    model, tokenizer = load("demo")
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=tokenize, **options)
    wanted = generate(model, tokenizer, QUESTION, **options)
    assert isinstance(prompt, list if tokenize else str) and wanted.startswith("A river is")
    assert generate(model, tokenizer, prompt=prompt) == wanted
    assert batch_generate(model, tokenizer, [prompt]).texts == [wanted]
    if not tokenize:
        assert generate(model, tokenizer, tokenizer.encode(prompt, add_special_tokens=False)) == wanted


def test_a_rendered_chat_cannot_forge_a_marker(tokenizer):
    marker = tokenizer.decode([min(tokenizer.eos_token_ids)])
    messages = [{"role": "user", "content": f"a {marker} b"}]
    ids, text = (tokenizer.apply_chat_template(messages, tokenize=choice) for choice in (True, False))
    assert text == tokenizer.decode(ids) and tokenizer.encode(text, allow_special_tokens=True) == ids
    assert tokenizer.encode(str.__str__(text)[:], allow_special_tokens=True) != ids
    assert tokenizer.encode(text + marker) == ids + tokenizer.encode(marker, add_special_tokens=False)


def test_every_tokenizer_has_one_interface(tokenizer):
    ids = tokenizer.encode(f"hi{tokenizer.decode(end := min(tokenizer.eos_token_ids))}", allow_special_tokens=True)
    assert ids == [*tokenizer.encode("hi", add_special_tokens=False), end]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "hi" == tokenizer.batch_decode([ids[:-1]])[0]
    assert tokenizer.eos_token_id in tokenizer.eos_token_ids and tokenizer.chat_template is not None


def test_verbose_and_the_steps_attributes(load, capsys):
    model, tokenizer = load("demo")
    text = generate(model, tokenizer, QUESTION, verbose=True)
    assert re.fullmatch(
        rf"{re.escape(text)}\n=+\nPrompt: .*\nGeneration: .*\nPeak memory: .*\n", capsys.readouterr().out
    )
    assert 0.01 < next(stream_generate(model, tokenizer, "a")).peak_memory < 100


def test_mlxs_seed_repeats_a_reply(load):
    model, tokenizer = load("demo")

    def sampled(seed):
        mx.random.seed(seed)
        return [generate(model, tokenizer, "the", 12, temp=2.0) for _ in range(2)]

    assert sampled(1) == sampled(1) and len({*sampled(1), *sampled(2)}) == 4


def test_a_prompt_cache_continues_the_conversation(tiny, load):
    model, tokenizer = load(tiny("k3"))
    cache, history = make_prompt_cache(model), []
    for text in ("My name is Ada.", "Who am I?"):
        history.append({"role": "user", "content": text})
        prompt = tokenizer.apply_chat_template(history[-1:], add_generation_prompt=True, thinking=False)
        processors = [scripted(tokenizer, "Hi")]
        *_, last = stream_generate(model, tokenizer, prompt, prompt_cache=cache, logits_processors=processors)
        assert last.prompt_tokens == len(tokenizer.apply_chat_template(history, thinking=False))
        history.append({"role": "assistant", "content": "Hi"})
    assert last.cached_tokens > 0

    cache = make_prompt_cache(model)
    first = [step.token for step in stream_generate(model, tokenizer, [5, 6], 3, prompt_cache=cache)]
    wanted = generate(model, tokenizer, [5, 6, *first, 7], 4)
    assert batch_generate(model, tokenizer, [[7]], 4, prompt_caches=[cache]).texts == [wanted]
    assert generate(model, tokenizer, [7], 4, prompt_cache=cache) == wanted
    with pytest.raises(mlx_kimi.InputError, match="either a chat or raw text"):
        generate(model, tokenizer, QUESTION, prompt_cache=cache)


def test_loads_arguments(load):
    whole = generate(*load("demo", tokenizer_config={"trust_remote_code": True}), QUESTION)
    model, tokenizer = load(path_or_hf_repo="demo", tokenizer_config={"eos_token": " is"})
    assert generate(model, tokenizer, QUESTION, thinking=False) == whole.partition(" is")[0]
    with pytest.warns(UserWarning, match="lazy has no effect"):
        model, _, config = mlx_kimi.load("demo", lazy=True, return_config=True)
    model.close()
    assert config["model_type"].startswith("kimi")
    with pytest.raises(mlx_kimi.InputError, match=r"mlx_lm\.fuse"):
        mlx_kimi.load("demo", adapter_path="adapters")


def test_every_argument_of_mlx_lm_works_or_is_explained():
    theirs = importlib.import_module("mlx_lm.generate")
    ours = {*inspect.signature(stream_generate).parameters, *REFUSED, *IGNORED, "kwargs", "verbose"}
    for function in (theirs.generate, theirs.stream_generate, theirs.generate_step):
        assert set(inspect.signature(function).parameters) <= ours
    page = (ROOT / "docs/mlx-lm.md").read_text().replace("-", "_")
    assert [name for name in REFUSED | IGNORED if f"{name}`" not in page] == []


@pytest.mark.parametrize("name", ["generate", "chat", "server"])
def test_every_flag_of_mlx_lm_is_known(name):
    source = inspect.getsource(importlib.import_module(f"mlx_lm.{name}"))
    theirs = set(re.findall(r'add_argument\(\s*"(--[\w-]+)"', source))
    ours = {flag for option in main.commands[name].params for flag in option.opts}
    assert len(theirs) > 5 and theirs - ours == set()


def test_flags_that_differ():
    asked = ["generate", "-p", "What is a river?"]
    wanted = reported(*asked, "--no-thinking")["text"]
    done = invoke(*asked, "--verbose", "False", "--chat-template-config", '{"enable_thinking": false}')
    assert done.stdout.strip() == wanted and "tok" not in done.stderr.partition("\n")[2]
    assert reported(*asked, "--no-thinking", "--extra-eos-token", " is")["text"] == wanted.partition(" is")[0]
    assert "--trust-remote-code has no effect" in invoke(*asked, "--trust-remote-code").stderr
    assert re.fullmatch(r".*--max-kv-size is not supported: .*context\.\n", refusal(*asked, "--max-kv-size", "512"))
