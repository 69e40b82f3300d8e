"""Several ranks as one: their process group, and the exchange of gradients and weights."""
