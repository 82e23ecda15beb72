"""Runs requests on one executor: who goes next, what is cached, and the step that they all share."""
