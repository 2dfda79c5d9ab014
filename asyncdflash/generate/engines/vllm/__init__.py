"""This engine has vLLM write the answers, in processes of its own.

`engine` deals the requests out, `process` starts and ends one copy of vLLM, and `worker` is the
script that runs there.
"""
