"""The back end that distributes a cohort's calls over forked processes."""
