"""OpenAI's Chat Completions API, and its older text completions."""
