"""Runs attempts on a Slurm cluster that shares the project's folder, from 22.05 on."""
