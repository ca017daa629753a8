"""Runs costly work in child processes, where limits are enforced, a crash is contained and a cancel is a kill.

    tokenizer (client.py, job_queue.py) ── fork server (fork_server.py) ── one process for each job (job.py)

The tokenizer has threads and ZeroMQ sockets, so it must not fork. The fork server has neither. It loads once what the
jobs need, so a job starts warm within milliseconds, and all memory that a job takes is returned when it ends.
"""
