"""The target model: its files, its weights, its taps and ways to have it answer."""
