"""The TCP side of the SDK's port, which looks like a ZeroMQ ROUTER to its clients.

A real ROUTER buffers a multipart message whole, lets every connection hold an unfinished frame for ever, and cannot
drop a peer. So the gateway owns the connections and reads ZeroMQ's frames itself, each header before its body.
"""
