from: {python: sums.py}
expose:
  "*": {readonly: true}
