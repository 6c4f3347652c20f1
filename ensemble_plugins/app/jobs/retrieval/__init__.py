"""The job with which the commands train an embedding."""
