import time


def run(params, context):
    context.progress(1, 2, "counting")
    time.sleep(params["seconds"])
    context.progress(2, 2)
    return {"done": True}
