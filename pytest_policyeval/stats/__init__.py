"""Statistical tests and confidence intervals, as pure functions of counts and samples."""
