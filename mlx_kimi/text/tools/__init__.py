"""Tool calls as each model writes them: the syntaxes, reading calls back, and the schemas of their arguments."""
