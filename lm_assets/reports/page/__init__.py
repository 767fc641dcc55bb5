"""`lm-assets report`: Python gathers what the page says, and the scripts in `static/` draw it."""
