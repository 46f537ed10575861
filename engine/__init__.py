"""Runs a VAE as a program: rewrite, schedule, place in one arena, execute. Private."""
