"""HTTP middleware and the launcher that both servers use."""
