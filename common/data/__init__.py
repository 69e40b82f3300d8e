"""Chat data on its way in: file → row → conversation → sample."""
