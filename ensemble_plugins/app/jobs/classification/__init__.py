"""The job with which the commands train a classifier."""
