"""OpenAI's API, over one loaded model. A request goes from `guard` through `app` and `parsing` to `worker`."""
