"""A job's conda environment, requirements or Apptainer image, as a run locks and builds them."""
