"""Where the prefix cache keeps entries: second questions about a document, and agent loops."""

import json
import random

import pytest
from hosted_models import write
from prefix_caches import assert_as_fresh, limit_entries, run, user
from support import passes

import mlx_kimi
from mlx_kimi.text.prompt import common_prefix_length

SYSTEM = {"role": "system", "content": "Be brief."}
TOOLS = [{"type": "function", "function": {"name": "tide"}}]
SHORT = ["Who?", "Why not?", "Where?"]
LONG = [f"{word} {'and so on, ' * 12}?" for word in ("Who", "Why not", "Where")]


def document(length, seed=0):
    """Letters and spaces, with no line break."""
    return "".join(random.Random(seed).choices("bcdfg ", k=length))


@pytest.fixture(scope="module")
def brief(tiny):
    model, tokenizer = mlx_kimi.load(tiny("brief"), context=4096)
    with model:
        yield model, tokenizer


@pytest.fixture
def with_entries(brief):
    """The model with an empty prefix cache that has room for so many entries."""
    plan = brief[0].plan
    yield lambda count: limit_entries(brief, count)
    brief[0].governor.adopt(plan)


def as_prompt(kind, tokenizer, text):
    """A prompt of one kind, its options, and its token ids."""
    if kind == "chat":
        messages = [SYSTEM, user(text)]
        return messages, {"thinking": False}, tokenizer.apply_chat_template(messages, thinking=False)
    return text if kind == "text" else tokenizer.encode(text), {}, tokenizer.encode(text)


def asking(loaded, kind, text, **more):
    """Returns a function that asks about a document, and gives the share of it that was reused, and the tokens."""
    tokenizer = loaded[1]
    start, end = (
        common_prefix_length(*(as_prompt(kind, tokenizer, before + after)[2] for after in "12"))
        for before in ("", text)
    )

    def ask(question, count=2):
        prompt, options, _ = as_prompt(kind, tokenizer, text + question)
        steps, _ = run(*loaded, prompt, count, **options, **more)
        return steps and ((steps[0].cached_tokens - start) / (end - start), steps[0].cached_tokens)

    return ask


def check_three_questions(loaded, kind, length, questions, count):
    text = document(length)
    ask = asking(loaded, kind, text)
    ask(questions[0])
    assert ask(questions[1])[0] >= 0.85
    share, cached = ask(questions[2])
    assert share >= 0.85
    if count > 1:
        assert cached == common_prefix_length(*(as_prompt(kind, loaded[1], text + each)[2] for each in questions[1:]))


@pytest.mark.parametrize(
    ("kind", "count", "separator", "questions"),
    [
        ("chat", 1, " ", SHORT),
        ("text", 2, "\n\n", SHORT),
        ("ids", 1, "\n\n", LONG),
        ("text", 24, " ", LONG),
    ],
)
def test_further_questions_about_a_document(kind, count, separator, questions, with_entries):
    check_three_questions(with_entries(count), kind, 300, [separator + each for each in questions], count)


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2, 4, 24])
@pytest.mark.parametrize("kind", ["chat", "text", "ids"])
@pytest.mark.parametrize("length", [300, 3000])
def test_every_kind_of_further_question(kind, count, length, with_entries):
    for separator, questions in ((" ", SHORT), ("\n\n", SHORT), ("\n\n", LONG)):
        check_three_questions(with_entries(count), kind, length, [separator + each for each in questions], count)


def test_questions_that_begin_alike_leave_an_entry_for_one_that_does_not(with_entries):
    loaded = with_entries(2)
    ask = asking(loaded, "chat", document(300))
    shares = [ask(question)[0] for question in (" What is it?", " What is not?", " Who?")]
    assert min(shares[1:]) >= 0.85
    prompt, options, ids = as_prompt("chat", loaded[1], document(300) + " Why?")
    assert_as_fresh(loaded[0], ids, run(*loaded, prompt, 2, **options)[0])


@pytest.mark.slow
def test_a_document_outlasts_another_prompt_and_its_own_later_turns(with_entries):
    loaded = with_entries(8)
    ask = asking(loaded, "chat", text := document(300))
    ask("\nWho?")
    messages = [SYSTEM, user(text + "\nWho?")]
    for turn in "abc":
        messages += [{"role": "assistant", "content": "Nobody."}, user(turn)]
        run(*loaded, messages, 2, thinking=False)
    run(*loaded, "the rain", 2)
    assert ask("\nWhy?")[0] >= 0.85


@pytest.mark.parametrize(
    ("kind", "count", "prepared"),
    [("chat", 1, ""), ("text", 2, ""), ("chat", 1, "\n" + LONG[0]), ("ids", 24, " " + LONG[0])],
)
def test_a_prepared_document(kind, count, prepared, with_entries, tmp_path):
    ask = asking(with_entries(count), kind, document(300), prompt_cache_file=tmp_path / "state")
    ask(prepared, 0)
    shares = []
    for question in ("\n\nWhy not?", "\n\nWhere?", " So?"):
        with_entries(count)  # as in a new process
        shares.append(ask(question)[0])
    assert min(shares) >= 0.95
    if count > 1:  # There is room for the fork too.
        assert shares[1] >= 1


def test_a_change_in_the_middle_reuses_an_interval_and_then_all_before_it(with_entries):
    loaded, text = with_entries(24), document(700)
    cached = []
    for hour in "123":
        messages = [{"role": "system", "content": text[:400] + hour + text[400:]}, user("a")]
        cached.append(run(*loaded, messages, 1, thinking=False)[0][0].cached_tokens)
    ids = [loaded[1].apply_chat_template([{"role": "system", "content": text[:400] + x}], thinking=False) for x in "12"]
    assert cached == [0, 256, common_prefix_length(*ids)]


def test_an_interrupted_turn_keeps_the_conversation(with_entries):
    loaded = with_entries(4)
    messages = [SYSTEM, user("a")]
    before = run(*loaded, messages, 1, thinking=False)[0][0].prompt_tokens
    messages += [{"role": "assistant", "content": "b"}, user(document(300))]
    with pytest.raises(ZeroDivisionError):
        mlx_kimi.generate(*loaded, messages, thinking=False, prompt_progress_callback=lambda done, _: 1 / (not done))
    assert run(*loaded, messages, 1, thinking=False)[0][0].cached_tokens == before


def test_a_model_without_recurrent_layers_continues_from_any_token(tmp_path, load):
    folder, file, text = write(tmp_path, "qwen3_moe"), tmp_path / "state", document(40)
    model, tokenizer = loaded = load(folder)
    run(*loaded, text + "Who?", 2, prompt_cache_file=file)
    for question, shared, options in (("Why?", 42, {}), ("", 39, {}), ("What?", 42, {"prompt_cache_file": file})):
        if options:
            model.prefix_cache.clear()
        steps, _ = run(*loaded, text + question, 2, **options)
        assert steps[0].cached_tokens == shared
        assert_as_fresh(model, tokenizer.encode(text + question), steps)


def add_round(messages, number):
    call = {"id": f"call{number}", "type": "function", "function": {"name": "tide", "arguments": {}}}
    messages.append({"role": "assistant", "content": "", "reasoning_content": "Hmm.", "tool_calls": [call]})
    messages.append({"role": "tool", "tool_call_id": call["id"], "content": "High water."})


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (1, {"tool_choice": "required"}),
        pytest.param(4, {"response_format": {"type": "json_object"}}, marks=pytest.mark.slow),
    ],
)
def test_an_agent_loop_with_a_notice_reads_no_message_twice(count, options, with_entries):
    model, tokenizer = loaded = with_entries(count)
    messages, before, plain = [user("Plan a crossing.")], 0, {"tools": TOOLS, "thinking": False}
    for number in range(3):
        steps, _ = run(*loaded, messages, 2, **plain, **options)
        assert steps[0].cached_tokens >= before
        ids = list(tokenizer.apply_chat_template(messages, **plain, **options))
        before = len(tokenizer.apply_chat_template(messages, **plain, add_generation_prompt=False))
        add_round(messages, number)
    steps, _ = run(*loaded, ids, 2)  # As token ids, the same prompt has no grammar to change the reply.
    assert steps[0].cached_tokens >= before
    assert_as_fresh(model, ids, steps)


# As Qwen3's does, it opens the reasoning of a new reply, and drops that of the replies before the last user message.
REWRITING_TEMPLATE = (
    "{{ tools | length }}{% for m in messages %}<|turn|>{{ m.role }}:"
    "{% if m.role == 'assistant' and not messages[loop.index:] | selectattr('role', '==', 'user') | list %}"
    "[{{ m.reasoning_content }}]{% endif %}{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:<think>{% endif %}"
)


def test_an_agent_loop_with_a_template_that_rewrites_turns(tmp_path, with_entries):
    """The hosted tokenizer's ids are all valid for the recurrent model that runs them."""
    settings = write(tmp_path, "qwen3_moe") / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": REWRITING_TEMPLATE}))
    model, tokenizer = with_entries(4)[0], mlx_kimi.load_tokenizer(tmp_path)
    messages, before = [user("Plan a crossing.")], []
    for number in range(4):
        ids = tokenizer.apply_chat_template(messages, tools=TOOLS)
        with passes(model) as rows:
            mlx_kimi.generate(model, tokenizer, messages, 2, tools=TOOLS)
        assert rows[0] == len(ids) - common_prefix_length(ids, before)
        before = ids
        add_round(messages, number)
        if number == 2:
            messages += [{"role": "assistant", "content": "Go."}, user("Thanks.")]
