"""Outside programs with their default settings, against our server on loopback. They are installed into scratch."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from serving import ask, serving, user
from support import GRANITE, ON_A_MAC, logits

import mlx_kimi

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("clients")]
WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
QUESTIONS = [
    {"question": "The capital of France is", "choices": ["Rome", "Paris", "a large banana"], "answer": 1},
    {"question": "Ice is frozen", "choices": ["water", "wood", "music"], "answer": 0},
    {"question": "Two plus two equals", "choices": ["seven", "green", "four"], "answer": 2},
]
AGENT = """
from pydantic import BaseModel
from pydantic_ai import Agent

class City(BaseModel):
    name: str
    country: str

for model in ("openai:granite", "openai-chat:granite", "anthropic:granite"):
    result = Agent(model, output_type=City).run_sync("Paris is the capital of France. Name that city.")
    print(result.output.model_dump_json())
"""


def run(*line, **options):
    done = subprocess.run(list(map(str, line)), stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    print(done.stdout[-6000:])
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def granite():
    with serving("--model", snapshot_download(GRANITE), "--context", "4096") as server:
        yield server


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder, uv = tmp_path_factory.mktemp("clients"), [sys.executable, "-m", "uv"]
    run(*uv, "venv", folder, "--python", sys.executable)
    packages = ["pydantic-ai-slim[openai,anthropic]", "llm", "lm-eval[api]", "transformers"]
    run(*uv, "pip", "install", "--python", folder, *packages)
    return folder / "bin"


@pytest.fixture
def environment(granite, tmp_path):
    keys = dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY"], "dummy")
    offline = dict.fromkeys(["HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"], "1")
    urls = {"OPENAI_BASE_URL": f"{granite.url}/v1", "ANTHROPIC_BASE_URL": granite.url}
    return {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "LLM_USER_PATH": str(tmp_path),
        **keys,
        **offline,
        **urls,
    }


def test_a_tool_round_trip_on_granite(granite):
    messages, tools = user("What is the weather in Oban?"), [{"type": "function", "function": WEATHER}]
    first = ask(granite, messages, tools=tools, max_tokens=80)
    (call,) = first.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oban"})
    messages += [
        first.choices[0].message,
        {"role": "tool", "tool_call_id": call.id, "content": "Rain, and 11 degrees."},
    ]
    second = ask(granite, messages, tools=tools, max_tokens=80)
    print(second.choices[0].message.content)
    assert "11" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


def test_pydantic_ai(programs, environment):
    cities = list(map(json.loads, run(programs / "python", "-c", AGENT, env=environment).splitlines()))
    assert cities == [{"name": "Paris", "country": "France"}] * 3


def test_llm_with_a_schema(programs, environment, granite, tmp_path):
    entry = {"model_id": "local", "model_name": "granite", "api_base": f"{granite.url}/v1", "supports_schema": True}
    (tmp_path / "extra-openai-models.yaml").write_text(json.dumps([entry]))
    dog = json.loads(
        run(programs / "llm", "-m", "local", "--schema", "name, age int", "Invent a dog.", env=environment)
    )
    assert isinstance(dog["name"], str) and isinstance(dog["age"], int)


def test_lm_evals_multiple_choice(programs, environment, granite, tmp_path):
    (tmp_path / "questions.json").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = {"task": "facts", "dataset_path": "json", "test_split": "train", "output_type": "multiple_choice"}
    task |= {"dataset_kwargs": {"data_files": str(tmp_path / "questions.json")}, "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "answer"}
    (tmp_path / "facts.yaml").write_text(json.dumps(task))
    folder = snapshot_download(GRANITE)
    model = [
        "--model",
        "local-completions",
        "--model_args",
        f"base_url={granite.url}/v1/completions,tokenizer={folder},model=granite",
    ]
    files = ["--include_path", tmp_path, "--output_path", tmp_path / "out", "--log_samples"]
    run(programs / "lm_eval", *model, "--tasks", "facts", *files, env=environment)
    (samples,) = tmp_path.glob("out/*/samples_*")
    model, tokenizer = mlx_kimi.load(folder, expert_cache="min")
    with model:
        for sample in map(json.loads, samples.read_text().splitlines()):
            assert sample["acc"] == 1
            start = len(tokenizer.encode(sample["doc"]["question"]))
            for choice, (got, _) in zip(sample["doc"]["choices"], sample["filtered_resps"], strict=True):
                ids = tokenizer.encode(f"{sample['doc']['question']} {choice}")
                scores = logits(model, ids[:-1]).astype(np.float64)
                scores = scores[range(len(scores)), ids[1:]] - np.logaddexp.reduce(scores, axis=1)
                assert abs(float(got) - scores[start - 1 :].sum()) < 0.01


@pytest.mark.skipif(ON_A_MAC, reason="the agents are confined with a Linux network namespace")
@pytest.mark.parametrize(("agent", "package"), [("claude", "@anthropic-ai/claude-code"), ("codex", "@openai/codex")])
def test_a_coding_agent_finds_its_first_request_cached(agent, package, tmp_path):
    run("npm", "install", "--prefix", tmp_path, package)
    script = Path(__file__).with_name("coding_agents.py")
    run("unshare", "--map-root-user", "--net", sys.executable, script, agent, tmp_path / "node_modules/.bin", tmp_path)
