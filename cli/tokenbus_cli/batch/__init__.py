"""`tokenbus run-batch`: a file of requests in, and a file of results out, in the format of OpenAI's Batch API."""
