"""Running a model for someone: `core.Inference.run(job, sink)`. Nothing here knows of HTTP serving."""
