import time


def run(params, context):
    for done in 0, 50, 100:
        context.progress(done, 100)
        time.sleep(0.05)
    return "Done."
