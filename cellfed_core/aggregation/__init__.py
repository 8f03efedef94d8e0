"""The parts of the aggregation pipeline that all nodes share."""
