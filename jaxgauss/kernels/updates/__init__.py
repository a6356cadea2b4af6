"""Images, conditionals and posteriors."""
