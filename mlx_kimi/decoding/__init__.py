"""From a prompt's ids to a reply: the token loop, sampling and stop strings."""
