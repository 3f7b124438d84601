"""`rota.Client` and `rota.AsyncClient`: the public API for Python."""
