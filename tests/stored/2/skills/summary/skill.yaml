description: Summarizes an order.
run: {prompt: prompt.md}
