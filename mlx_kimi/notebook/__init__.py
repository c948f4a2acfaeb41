"""For notebooks: a chat that streams into its cell, and plots."""
