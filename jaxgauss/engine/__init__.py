"""Running a kernel, a function of one problem, over a batch."""
