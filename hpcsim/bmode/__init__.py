"""The CMB B-mode study: internal linear combinations, and networks that remove their bias."""
