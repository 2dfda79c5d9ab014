"""This engine has vLLM write the answers, in processes of its own."""
