def run(params, context):
    return context.caller
