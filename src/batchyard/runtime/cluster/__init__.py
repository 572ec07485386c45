"""What runs on a cluster that the driver reaches over SSH: on its login node, and on its nodes."""
