"""An HTTP server for one loaded model, with OpenAI's and Anthropic's APIs.

A request passes `guard.py` and is routed in `app.py`. Its dialect (`openai/`, `responses/` or `anthropic/`) turns it
into engine requests, which the model's thread in `worker.py` runs in a batch. Their tokens become the one stream of
events in `events.py`. The dialect's writer puts those in its own shapes, and `responding.py` sends them.
"""
