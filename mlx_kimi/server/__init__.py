"""An OpenAI-compatible HTTP server for one loaded model.

A request passes `guard.py`, is routed in `app.py`, becomes an engine `Request` in `parsing.py`, and waits for the
model's thread in `worker.py`. `responding.py` sends its tokens back, in the shapes that `openai_format.py` makes.
"""
