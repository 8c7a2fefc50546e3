"""Reading batches: where their files are, what their labels are, and their pixels."""
