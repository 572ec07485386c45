"""Gives an attempt its provisions: an image, packages, mounts and secrets.

Getting them blocks, so a process of its own does it: the attempt's keeper. It then becomes the job,
or stays to look after the job's container. Attempts without provisions import none of this.
"""
