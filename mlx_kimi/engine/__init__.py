"""From a prompt's ids to a reply: the token loop, sampling, stop strings, drafts and saved states."""
