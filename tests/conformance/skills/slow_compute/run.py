import time


def run(params):
    time.sleep(params["seconds"])
    return "Done."
