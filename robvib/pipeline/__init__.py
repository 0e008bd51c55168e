"""From a request to records: `build_plan` resolves the request, and `run_plan` runs the plan."""
