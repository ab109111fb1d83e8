"""All parties in one process: for pipelines that already hold every input, and to try a study out."""
