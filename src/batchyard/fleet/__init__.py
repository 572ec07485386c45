"""Launch EC2 instances from ParallelCluster's fleet config, and power Slurm's nodes with them.

The names here are the Python interface. The Slurm half is reached through `batchyard fleet`.
"""

from batchyard.fleet.ec2 import Instance
from batchyard.fleet.launch import Fleet, Launch
from batchyard.fleet.shortfall import Shortfall

__all__ = ["Fleet", "Instance", "Launch", "Shortfall"]
