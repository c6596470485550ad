"""Text on its way in and out: prompt files, chat templates and detokenising."""
