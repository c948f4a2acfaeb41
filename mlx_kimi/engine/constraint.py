"""Enforced output: llguidance says which tokens a reply's grammar allows next.

The grammar starts after the reasoning, which is free. Where it allows only one token, that token needs no logits, so a
run of such tokens goes through the model in one forward pass.
"""

import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from mlx_kimi.errors import InputError
from mlx_kimi.text.chat_options import OutputRules
from mlx_kimi.text.grammar import ReplyFormat, reply_grammar
from mlx_kimi.text.prompt import ReplyStart
from mlx_kimi.text.tokenizer import Tokenizer
from mlx_kimi.text.tools.schemas import SchemaError

if TYPE_CHECKING:
    from llguidance import LLMatcher


@dataclass(frozen=True)
class Grammar:
    """A reply's compiled grammar. Its matchers are only copied, so one grammar can serve several replies."""

    at_once: "LLMatcher | None"  # for a reply with no reasoning. None if the prompt has begun the reasoning
    after_reasoning: "LLMatcher | None"  # None if the model cannot reason
    reasoning_start: int | None
    reasoning_end: int | None
    wrong_exits: frozenset[int]  # the other tokens with which a model might leave its reasoning
    eos_tokens: frozenset[int]


def compile_grammar(rules: OutputRules, tokenizer: Tokenizer, start: ReplyStart | None) -> Grammar:
    """Compiles the grammar of a chat's reply, or with no `start`, of a continuation of raw text."""
    reply_format = tokenizer.reply_format if start else ReplyFormat(tokenizer.reply_format.markers, None)
    start = start or ReplyStart()
    markers, syntax = reply_format.markers, reply_format.calls
    if rules.functions and rules.max_calls != 0 and not (syntax and syntax.call):
        raise InputError(
            "This model's tool calls cannot be enforced, because their syntax is not known. "
            "Use tool_choice auto, with no strict tool and no response_format.",
            option="tool_choice" if rules.must_call else "tools",
        )
    at_once = after_reasoning = None
    if start.is_reasoning or start.may_reason:
        after_reasoning = _matcher(rules, reply_format, tokenizer, after_reasoning=True)
    if not start.is_reasoning:
        at_once = _matcher(rules, reply_format, tokenizer, answer=start.answer)
    call_start = syntax.start if syntax else ""
    return Grammar(
        at_once,
        after_reasoning,
        markers.get(reply_format.reasoning_start or ""),
        markers.get(reply_format.reasoning_end or ""),
        frozenset({*tokenizer.eos_token_ids, *(token for name, token in markers.items() if name in call_start)}),
        frozenset(tokenizer.grammar_vocabulary.eos_tokens),
    )


def _matcher(
    rules: OutputRules, reply_format: ReplyFormat, tokenizer: Tokenizer, after_reasoning: bool = False, answer: str = ""
) -> "LLMatcher":
    """Returns a matcher that has read the `answer` so far. An error names the schema at fault."""
    from llguidance import LLMatcher, LLParserLimits

    def compiled(text: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(tokenizer.grammar_vocabulary, text, log_level=0, limits=limits)
        matcher.compute_logit_bias()
        return matcher

    def build(some_rules: OutputRules, subject: str, option: str) -> LLMatcher:
        try:
            text = reply_grammar(
                some_rules, reply_format, after_reasoning, bool(answer), lambda text: not compiled(text).is_error()
            )
            matcher = compiled(text)
            if matcher.is_error():
                raise SchemaError(_reason(matcher))
        except (SchemaError, TypeError, UnicodeError) as error:  # a schema from Python may hold anything
            raise InputError(f"{subject} cannot be enforced: {error}.", option=option) from error
        return matcher

    try:
        matcher = build(rules, "The tools' schemas", "tools")
    except InputError:
        if rules.schema is not None:
            build(replace(rules, functions=(), must_call=False), "The schema of response_format", "response_format")
        for function in rules.functions:
            alone = replace(rules, schema=None, functions=[function], must_call=True)
            build(alone, f"The schema of the tool {function['name']!r:.80}", "tools")
        raise
    if answer and not matcher.consume_tokens(tokenizer.encode_piece(answer)):
        raise InputError("The message that is to be continued does not follow the response_format.")
    return matcher


def _reason(matcher: "LLMatcher") -> str:
    """llguidance's error, without its quotation of a grammar that the user never saw."""
    message = re.split(r"\n\s*\d+ \|", matcher.get_error())[0]
    return " ".join(re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message).split())[:300]


class Constraint:
    """One reply's place in its grammar."""

    def __init__(self, grammar: Grammar, vocab_size: int) -> None:
        self._grammar = grammar
        self._vocab_size = vocab_size  # the model's, which may differ a little from the tokenizer's
        self._matcher = grammar.at_once and grammar.at_once.deep_copy()  # None during the reasoning
        self._may_reason = bool(grammar.at_once and grammar.after_reasoning)
        self._allowed: np.ndarray | None = None

    @property
    def allowed(self) -> np.ndarray | None:
        """Whether each token of the vocabulary may come next. None allows them all."""
        if self._matcher and self._allowed is None:
            bias = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: self._vocab_size]
            if self._matcher.is_error():
                raise InputError(f"The reply's format could not be enforced: {_reason(self._matcher)}.")
            self._allowed = np.zeros(self._vocab_size, bool)
            self._allowed[: len(bias)] = bias
            if self._may_reason:
                self._allowed[self._grammar.reasoning_start] = True
        return self._allowed

    @property
    def forced_token(self) -> int | None:
        """The next token, if the grammar leaves no choice. A choice among end tokens is none."""
        eos_tokens = self._grammar.eos_tokens
        if self.allowed is None or np.count_nonzero(self.allowed) > len(eos_tokens):
            return None
        tokens = np.flatnonzero(self.allowed).tolist()
        return tokens[-1] if len(tokens) == 1 or eos_tokens.issuperset(tokens) else None

    def corrected(self, token: int) -> int:
        """Returns a sampled token. One that would leave the reasoning without an answer closes it instead."""
        if self._matcher is None and token in self._grammar.wrong_exits and self._grammar.reasoning_end is not None:
            return self._grammar.reasoning_end
        return token

    def consume(self, token: int) -> None:
        grammar = self._grammar
        if self._may_reason and token == grammar.reasoning_start:
            self._matcher = None
        elif self._matcher is None:
            if token == grammar.reasoning_end and grammar.after_reasoning:
                self._matcher = grammar.after_reasoning.deep_copy()
        elif not self._matcher.consume_token(token):
            raise InputError(f"The reply's format does not allow the token {token}, which a sampler or `begun` gave.")
        self._may_reason = False
        self._allowed = None
