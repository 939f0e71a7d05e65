import os


def run(params):
    os._exit(1)
