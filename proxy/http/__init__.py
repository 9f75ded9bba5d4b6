"""Serves the routes: it admits each request, reads its body, and hands it to the lifecycle."""
