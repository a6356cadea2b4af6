"""From rows to means and scatters."""
